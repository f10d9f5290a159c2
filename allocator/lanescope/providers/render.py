"""Compiles selected content into the keyword arguments of one API's `create`."""

from itertools import pairwise

from msgspec import Struct

from lanescope.content.receipts import CountedContent
from lanescope.content.selected import Piece, Section, Selected
from lanescope.content.wire import Json
from lanescope.errors import LanescopeError
from lanescope.models.routes import cache_of, limits_of
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api
from lanescope.providers import settings as request_settings
from lanescope.providers.breakpoints import ends_of, mark_anthropic, mark_openai
from lanescope.providers.translate import Translator
from lanescope.providers.writers import WRITERS

# Any change to how content is laid out or rendered needs a new release.
ADAPTER_RELEASE = "fit-3"
WIRE_RELEASE = "wire-1"  # For a request that is fitted in place.


class Target(Struct, frozen=True):
    """Where a request is going, as far as that is known."""

    api: Api
    provider: str | None
    model: str | None
    output_cap: int
    cache_lifetime: str | None


class Rendered(Struct, frozen=True):
    request: Json
    counted: dict[
        int, CountedContent
    ]  # For the messages and tools that went in as they were counted, by `id()`.
    marked: set[int]  # Those of them that were then given a breakpoint.


class _Layout(Struct, frozen=True):
    """The messages of a request, and the places among them at which later calls may differ."""

    messages: list[Json]
    demonstrations: list[Json]
    history: list[Json]
    notes: list[Json]
    current: list[Json]
    settled: list[Json | None]

    def places(self, *bodies: Json | None) -> list[int]:
        """A message that was joined to another is not found, and goes without."""
        return [index for body in bodies for index, each in enumerate(self.messages) if each is body]

    def before(self, *bodies: Json) -> list[int]:
        return [index - 1 for index in self.places(*bodies) if index]


def render(selected: Selected, target: Target, settings: Json) -> Rendered:
    pieces = [piece for section in selected.sections.values() for piece in section]
    counted = {id(piece.body): piece.counted for piece in pieces if piece.counted}
    request, layout = _lay_out(selected, target, pieces)
    request |= settings
    if target.output_cap and not selected.on_wire and not request_settings.own_cap(settings):
        request[WRITERS[target.api].OUTPUT_CAP] = target.output_cap
    if selected.as_given:
        return Rendered(request, counted, set())
    if not selected.on_wire:
        request_settings.make_consistent(request)
    cache_for = _cache_for_anthropic if target.api == ANTHROPIC else _cache_for_openai
    return Rendered(request, counted, cache_for(request, layout, selected, target, list(counted.values())))


def _lay_out(selected: Selected, target: Target, pieces: list[Piece]) -> tuple[Json, _Layout]:
    api = target.api
    sections = selected.sections
    translator = Translator(api, unmark=api == CHAT and _refuses_markers(target, pieces))
    last_body: dict[int, Json] = {}

    def written(section: Section) -> list[Json]:
        bodies: list[Json] = []
        for piece in sections.get(section, ()):
            bodies += [piece.body] if selected.on_wire else translator.message(piece)
            if selected.settled and bodies:
                last_body[id(piece)] = bodies[-1]
        return bodies

    system = next((body["content"] for body in written("system")), None)
    preamble = written("preamble")
    demonstrations = written("demonstrations")
    history = written("history")
    notes = []
    if "notes" in sections:
        notes = [{"role": "user", "content": "".join(each.body for each in sections["notes"])}]
    current = written("current")
    conversation = demonstrations + history + notes + current
    messages_key, system_key = request_settings.content_keys(api)
    if selected.on_wire and not _has_stray_system_message(api, selected, preamble + conversation):
        request: Json = {messages_key: preamble + conversation}
        if system_key and system is not None:
            request[system_key] = system
    else:
        request = WRITERS[api].assemble(system, preamble, conversation)
    messages = request[messages_key]
    if api == RESPONSES and selected.plain_input and len(messages) == 1:
        request["input"] = messages[0]["content"]
        messages = []
    if api == ANTHROPIC and "current" in sections and not messages and not selected.as_given:
        raise LanescopeError(
            "not_portable", "every message is empty, which this API refuses. Give one some text."
        )
    if "tools" in sections:
        request["tools"] = [
            tool.body if selected.on_wire else translator.tool(tool) for tool in sections["tools"]
        ]
    settled = [last_body.get(id(piece)) for piece in selected.settled]
    return request, _Layout(messages, demonstrations, history, notes, current, settled)


def _has_stray_system_message(api: Api, selected: Selected, messages: list[Json]) -> bool:
    """Anthropic takes a system message only after a user's, which a cut may have taken away."""
    if api != ANTHROPIC or not selected.edited:
        return False
    roles = ["assistant", *(message.get("role") for message in messages)]
    return ("assistant", "system") in pairwise(roles)


def _cache_for_anthropic(
    request: Json, layout: _Layout, selected: Selected, target: Target, counted: list[CountedContent]
) -> set[int]:
    if selected.edited and limits_of(target.provider, target.model).binds_thinking:
        request_settings.drop_stale_thinking(request, signed=any(each.signed_tokens for each in counted))
    if selected.on_wire:
        rule = cache_of(target.provider, target.model)
        # Our sizes can be half of the provider's, so only a prompt that is far too short to be cached goes without.
        is_too_short = 2 * sum([each.receipt.tokens for each in counted]) < rule.min_tokens
        if rule.writes != "breakpoints" or (is_too_short and not target.cache_lifetime):
            return set()
    ends = ends_of(
        last=len(layout.messages) - 1 if layout.messages else None,
        before_notes=layout.before(*layout.notes),
        reads_past_notes=not layout.notes or len(layout.current) > 1,
        settled=layout.places(*layout.settled),
        earlier=layout.places(*layout.history[-1:], *layout.demonstrations[-1:]),
    )
    return mark_anthropic(request, ends, target.cache_lifetime, any(each.marked for each in counted))


def _cache_for_openai(
    request: Json, layout: _Layout, selected: Selected, target: Target, counted: list[CountedContent]
) -> set[int]:
    rule = cache_of(target.provider, target.model)
    request_settings.ask_for_lifetime(request, target.cache_lifetime, rule)
    if rule.writes != "end" or any(each.marked and target.api in each.apis for each in counted):
        return set()
    if selected.on_wire and not selected.edited:
        return set()  # The provider's own breakpoint, at the end, serves a history that only grows.
    # These models read from any earlier breakpoint, so only the place where clearing now ends needs one.
    places = layout.before(*layout.notes) + layout.places(*layout.settled[-1:])
    places += layout.before(*(layout.history + layout.notes + layout.current)[:1])
    return mark_openai(layout.messages, places, target.api == RESPONSES)


def _refuses_markers(target: Target, pieces: list[Piece]) -> bool:
    """Gateways take Anthropic's markers in Chat requests, and OpenAI does not."""
    if target.model:
        return target.model.startswith(("gpt-", "chatgpt", "o1", "o3", "o4"))
    return any(piece.counted and piece.counted.apis == {ANTHROPIC} for piece in pieces)
