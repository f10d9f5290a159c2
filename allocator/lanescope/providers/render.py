"""Compiles selected content into the keyword arguments of one API's `create`."""

from msgspec import Struct

from lanescope.content.receipts import Counted
from lanescope.content.selected import Piece, Section, Selected
from lanescope.content.wire import Json
from lanescope.errors import LanescopeError
from lanescope.models.routes import cache_of, limits_of
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api
from lanescope.providers import settings as request_settings
from lanescope.providers.breakpoints import Ends, mark_anthropic, mark_openai
from lanescope.providers.translate import Translator
from lanescope.providers.writers import WRITERS

# Any change to how content is laid out or rendered needs a new release.
ADAPTER_RELEASE = "fit-2"


class Target(Struct, frozen=True):
    """Where a request is going, as far as that is known."""

    api: Api
    provider: str | None
    model: str | None
    output_cap: int
    cache_lifetime: str | None


class Rendered(Struct, frozen=True):
    request: Json
    counted: dict[int, Counted]  # For the messages and tools that went in as they were counted, by `id()`.
    marked: set[int]  # Those of them that were then given a breakpoint.


def render(selected: Selected, target: Target, settings: Json) -> Rendered:
    api, sections = target.api, selected.sections
    pieces = [piece for section in sections.values() for piece in section]
    counted = {id(piece.body): piece.counted for piece in pieces if piece.counted}
    translator = Translator(api, unmark=api == CHAT and _refuses_markers(target, pieces))
    last_body: dict[int, Json] = {}

    def written(section: Section) -> list[Json]:
        bodies: list[Json] = []
        for piece in sections.get(section, ()):
            bodies += translator.message(piece)
            if selected.settled and bodies:
                last_body[id(piece)] = bodies[-1]
        return bodies

    system = next((body["content"] for body in written("system")), None)
    preamble, demonstrations, history = written("preamble"), written("demonstrations"), written("history")
    notes = (
        [{"role": "user", "content": "".join(each.body for each in sections["notes"])}]
        if "notes" in sections
        else []
    )
    current = written("current")
    request = WRITERS[api].assemble(system, preamble, demonstrations + history + notes + current)
    messages = request["input" if api == RESPONSES else "messages"]
    if api == RESPONSES and selected.plain_input and len(messages) == 1:
        request["input"], messages = messages[0]["content"], []
    if "tools" in sections:
        request["tools"] = list(map(translator.tool, sections["tools"]))
    request |= settings
    if target.output_cap and not request_settings.own_cap(settings):
        request[WRITERS[api].OUTPUT_CAP] = target.output_cap
    if selected.as_given:
        return Rendered(request, counted, set())
    if api == ANTHROPIC and "current" in sections and not messages:
        raise LanescopeError(
            "not_portable", "every message is empty, which this API refuses. Give one some text."
        )
    request_settings.make_consistent(request)
    if api == ANTHROPIC and selected.edited and limits_of(target.provider, target.model).binds_thinking:
        request_settings.drop_stale_thinking(
            request, signed=any(each.signed_tokens for each in counted.values())
        )

    def places(*bodies: Json | None) -> list[int]:
        """A message that was joined to another is not found, and goes without."""
        return [index for body in bodies for index, each in enumerate(messages) if each is body]

    before_notes = [index - 1 for index in places(*notes) if index]
    settled = places(*(last_body.get(id(piece)) for piece in selected.settled))
    if api == ANTHROPIC:
        # Notes differ with each question, so what follows them is only read again within a tool loop.
        latest = [len(messages) - 1] if messages and (not notes or len(current) > 1) else before_notes
        earlier = places(*history[-1:], *demonstrations[-1:])
        ends = Ends(latest[0] if latest else None, before_notes + settled, earlier)
        has_own = any(each.marked for each in counted.values())
        return Rendered(request, counted, mark_anthropic(request, ends, target.cache_lifetime, has_own))
    rule = cache_of(target.provider, target.model)
    request_settings.ask_for_lifetime(request, target.cache_lifetime, rule)
    if rule.writes != "end" or any(each.marked and api in each.apis for each in counted.values()):
        return Rendered(request, counted, set())
    prefix = [index - 1 for index in places(*(history + notes + current)[:1]) if index]
    return Rendered(
        request, counted, mark_openai(messages, before_notes + settled + prefix, api == RESPONSES)
    )


def _refuses_markers(target: Target, pieces: list[Piece]) -> bool:
    """Gateways take Anthropic's markers in Chat requests, and OpenAI does not."""
    if target.model:
        return target.model.startswith(("gpt-", "chatgpt", "o1", "o3", "o4"))
    return any(piece.counted and piece.counted.apis == {ANTHROPIC} for piece in pieces)
