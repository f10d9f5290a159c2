"""A request's settings beside its content: those that a provider would refuse, and those that we add."""

from lanescope.content.wire import Json
from lanescope.errors import InvalidInput
from lanescope.models.rules import Cache
from lanescope.prompts.messages import read_tool
from lanescope.prompts.parts import ANTHROPIC, RESPONSES, Api
from lanescope.providers.reports import at

CONTENT_KEYS = {"messages", "input", "system", "instructions", "tools"}
# With one of these, the provider adds to the prompt or edits it.
HIDDEN_INPUT_KEYS = ("previous_response_id", "conversation", "prompt", "mcp_servers", "context_management")
THINKING_BETA = "thinking-binding-controls-2026-08-01"
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def content_keys(api: Api) -> tuple[str, str | None]:
    """Where a request keeps its messages, and its instructions if those stand apart."""
    if api == RESPONSES:
        return "input", "instructions"
    return "messages", "system" if api == ANTHROPIC else None


def own_cap(settings: Json) -> int | None:
    return next((cap for key in _CAPS if type(cap := settings.get(key)) is int and cap > 0), None)


def check(settings: Json, *, as_given: bool) -> None:
    if clash := sorted(settings.keys() & CONTENT_KEYS):
        raise InvalidInput("invalid_request", f"pass {clash[0]} to fit, so that it is counted.")
    if settings.get("truncation") == "auto" and not as_given:
        raise InvalidInput(
            "invalid_request", "truncation='auto' lets the provider drop input unrecorded. Remove it."
        )


def make_consistent(request: Json) -> None:
    """With the tools that were selected, and the cap."""
    if "tools" not in request:  # The APIs refuse these without tools, and all of them may have been dropped.
        request.pop("parallel_tool_calls", None)
        if request.get("tool_choice") in ("auto", "none", {"type": "auto"}, {"type": "none"}):
            del request["tool_choice"]
    if choice := request.get("tool_choice"):
        sent = {read_tool(body, "a tool").name for body in request.get("tools", ())}
        forced = at(choice, "name") or at(choice, "function", "name") or at(choice, "custom", "name")
        if not sent or (forced and forced not in sent):
            message = f"tool_choice needs {repr(forced) if forced else 'a tool'}, which was not selected."
            raise InvalidInput(
                "invalid_request", f"{message} Offer fewer tools, or raise the tools lane's limits."
            )
    if 0 < (cap := own_cap(request) or 0) <= (budget := at(request, "thinking", "budget_tokens") or 0):
        message = f"the thinking budget of {budget:,} must be under the output cap of {cap:,}."
        raise InvalidInput("invalid_request", f"{message} Set reserves.reasoning to it.")


def drop_stale_thinking(request: Json, *, signed: bool) -> None:
    """Have the provider drop the thinking that an edit has voided, where it would otherwise refuse the request."""
    thinking = request.get("thinking") or ({"type": "adaptive"} if signed else {})
    if thinking.get("type") not in ("enabled", "adaptive") or "block_binding" in thinking:
        return
    request["thinking"] = {**thinking, "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    headers = dict(request.get("extra_headers") or {})
    name = next((key for key in headers if key.lower() == "anthropic-beta"), None)
    if name is None and "betas" in request:
        request["betas"] = list(dict.fromkeys([*request["betas"], THINKING_BETA]))
    elif THINKING_BETA not in (own := headers.get(name, "")):
        request["extra_headers"] = headers | {name or "anthropic-beta": f"{own},{THINKING_BETA}".lstrip(",")}


def ask_for_lifetime(request: Json, lifetime: str | None, rule: Cache) -> None:
    """For OpenAI. A lifetime that the route does not offer is left out."""
    if rule.writes == "end" and lifetime in ("30m", "12h"):
        request["prompt_cache_options"] = {"ttl": lifetime, **(request.get("prompt_cache_options") or {})}
    elif rule.writes == "everywhere" and lifetime == "24h":
        request.setdefault("prompt_cache_retention", lifetime)
