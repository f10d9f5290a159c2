"""Compiles selected content into the keyword arguments of one API's `create`."""

from typing import Any, Protocol

from lanescope.content.messages import ANTHROPIC, CHAT, RESPONSES, Api, Message, Tool, read_message, read_tool
from lanescope.content.selected import Section, Selected
from lanescope.content.wire import Json
from lanescope.errors import InvalidInput
from lanescope.providers import anthropic_messages, openai_chat, openai_responses
from lanescope.providers.breakpoints import mark_cache
from lanescope.providers.reports import at

# Any change to how content is laid out or rendered needs a new release.
ADAPTER_RELEASE = "fit-2"
_OURS = {"messages", "input", "system", "instructions", "tools"}
_CAPS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}


class Writer(Protocol):
    OUTPUT_CAP: str

    def write_message(self, message: Message) -> list[Json]: ...
    def write_tool(self, tool: Tool) -> Json: ...
    def assemble(self, system: Any, preamble: list[Json], messages: list[Json]) -> Json: ...


WRITERS: dict[Api, Writer] = {CHAT: openai_chat, RESPONSES: openai_responses, ANTHROPIC: anthropic_messages}


def render(selected: Selected, api: Api, output_cap: int, settings: Json) -> Json:
    _check_settings(settings)
    writer, sections = WRITERS[api], selected.sections

    def written(section: Section) -> list[Json]:
        bodies: list[Json] = []
        for body in sections.get(section, ()):
            message = read_message(body, "a message")
            bodies += [body] if api in message.apis else writer.write_message(message)
        return bodies

    demonstrations, history, current = written("demonstrations"), written("history"), written("current")
    notes: list[Json] = (
        [{"role": "user", "content": "".join(sections["notes"])}] if "notes" in sections else []
    )
    system = sections["system"][0]["content"] if "system" in sections else None
    request = writer.assemble(system, written("preamble"), demonstrations + history + notes + current)
    if api == RESPONSES and selected.plain_input and len(request["input"]) == 1:
        request["input"] = request["input"][0]["content"]
    for body in sections.get("tools", ()):
        tool = read_tool(body, "a tool")
        request.setdefault("tools", []).append(body if tool.api in (api, None) else writer.write_tool(tool))
    request |= settings
    if "tools" not in request:  # The APIs refuse these without tools, and all of them may have been dropped.
        request.pop("parallel_tool_calls", None)
        if request.get("tool_choice") in ("auto", "none", {"type": "auto"}, {"type": "none"}):
            del request["tool_choice"]
    _check_consistent(request, output_cap)
    if output_cap:
        request[writer.OUTPUT_CAP] = output_cap
    if api == ANTHROPIC:
        # Notes differ with each question, so what follows them is only read again within a tool loop.
        tail = request["messages"][-1:] if not notes or len(current) > 1 else []
        mark_cache(request, demonstrations[-1:] + history[-1:] + tail)
    return request


def _check_consistent(request: Json, output_cap: int) -> None:
    """What a provider would refuse, once tools have been dropped and the cap is set."""
    choice, sent = (
        request.get("tool_choice"),
        {read_tool(body, "a tool").name for body in request.get("tools", ())},
    )
    forced = at(choice, "name") or at(choice, "function", "name") or at(choice, "custom", "name")
    if (forced and forced not in sent) or (choice and not sent):
        message = f"tool_choice needs {repr(forced) if forced else 'a tool'}, which was not selected."
        raise InvalidInput(
            "invalid_request", f"{message} Offer fewer tools, or raise the tools lane's limits."
        )
    if 0 < output_cap <= (budget := at(request, "thinking", "budget_tokens") or 0):
        message = f"the thinking budget of {budget:,} must be under the output cap of {output_cap:,}."
        raise InvalidInput("invalid_request", f"{message} Set reserves.reasoning to it.")


def _check_settings(settings: Json) -> None:
    if clash := sorted(settings.keys() & _OURS):
        raise InvalidInput("invalid_request", f"pass {clash[0]} to fit, so that it is counted.")
    if clash := sorted(settings.keys() & _CAPS):
        raise InvalidInput("invalid_request", f"{clash[0]} comes from the policy. Set reserves.output there.")
    if settings.get("truncation") == "auto":
        raise InvalidInput(
            "invalid_request", "truncation='auto' lets the provider drop input unrecorded. Remove it."
        )
