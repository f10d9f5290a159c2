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
from lanescope.providers.breakpoints import mark_anthropic, mark_openai, reuse_points
from lanescope.providers.translate import Translator
from lanescope.providers.writers import WRITERS

# Any change to how content is laid out or rendered needs a new release.
ADAPTER_RELEASE = "fit-3"
WIRE_RELEASE = "wire-1"  # For a request that is fitted in place.
_OPENAI_MODEL_PREFIXES = ("gpt-", "chatgpt", "o1", "o3", "o4")


class Target(Struct, frozen=True):
    """Where a request is going, as far as that is known."""

    api: Api
    provider: str | None
    model: str | None
    output_cap: int
    cache_lifetime: str | None


class Rendered(Struct, frozen=True):
    """A finished request, with the counts that still hold for its messages and tools."""

    request: Json
    # The count of each selected message and tool, by its `id()`. One that was translated is a new object, and has none.
    counted: dict[int, CountedContent]
    marked: set[int]  # The `id()` of each message that was changed to take a breakpoint.


class _Layout(Struct, frozen=True):
    """A request's messages, and the sections that they came from. Breakpoints are placed by it."""

    messages: list[Json]
    demonstrations: list[Json]
    history: list[Json]
    notes: list[Json]
    current: list[Json]
    # The message with which the cleared history ended on the previous call, and the one with which it ends now.
    settled: list[Json | None]

    def indexes_of(self, *bodies: Json | None) -> list[int]:
        """Return the indexes of these very objects. One that was merged into another message is left out."""
        indexes = []
        for body in bodies:
            for index, message in enumerate(self.messages):
                if message is body:
                    indexes.append(index)
        return indexes

    def indexes_before(self, *bodies: Json) -> list[int]:
        """Return the index of the message in front of each of these, where there is one."""
        return [index - 1 for index in self.indexes_of(*bodies) if index > 0]


def render(selected: Selected, target: Target, settings: Json) -> Rendered:
    """Return the request for the selected content, with its settings, output cap and cache breakpoints."""
    pieces = [piece for section in selected.sections.values() for piece in section]
    counted = {id(piece.body): piece.counted for piece in pieces if piece.counted}
    request, layout = _lay_out(selected, target, pieces)
    request |= settings
    if target.output_cap and not selected.on_wire and not request_settings.requested_output_cap(settings):
        request[WRITERS[target.api].OUTPUT_CAP] = target.output_cap
    if selected.as_given:
        return Rendered(request, counted, marked=set())
    if not selected.on_wire:
        request_settings.make_consistent(request)

    counts = list(counted.values())
    if target.api == ANTHROPIC:
        _drop_invalidated_thinking(request, selected, target, counts)
        marked = _cache_for_anthropic(request, layout, selected, target, counts)
    else:
        marked = _cache_for_openai(request, layout, selected, target, counts)
    return Rendered(request, counted, marked)


def _lay_out(selected: Selected, target: Target, pieces: list[Piece]) -> tuple[Json, _Layout]:
    """Return a request that holds only the content, and the layout of its messages."""
    api = target.api
    sections = selected.sections
    unmark = api == CHAT and _refuses_markers(target, pieces)
    translator = Translator(api, unmark=unmark)
    # A piece can become several messages. This holds the last of them, by the piece's `id()`.
    last_message: dict[int, Json] = {}

    def write(section: Section) -> list[Json]:
        bodies: list[Json] = []
        for piece in sections.get(section, ()):
            if selected.on_wire:
                bodies.append(piece.body)
            else:
                bodies += translator.message(piece)
            if selected.settled and bodies:
                last_message[id(piece)] = bodies[-1]
        return bodies

    system_messages = write("system")
    system = system_messages[0]["content"] if system_messages else None
    preamble = write("preamble")
    demonstrations = write("demonstrations")
    history = write("history")
    notes = []
    if "notes" in sections:
        text = "".join(note.body for note in sections["notes"])
        notes = [{"role": "user", "content": text}]
    current = write("current")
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
        # The input was given as one string, so it is sent as one.
        request["input"] = messages[0]["content"]
        messages = []
    if api == ANTHROPIC and "current" in sections and not messages and not selected.as_given:
        raise LanescopeError(
            "not_portable", "every message is empty, which this API refuses. Give one some text."
        )
    if "tools" in sections:
        tools = sections["tools"]
        request["tools"] = [tool.body if selected.on_wire else translator.tool(tool) for tool in tools]

    layout = _Layout(
        messages=messages,
        demonstrations=demonstrations,
        history=history,
        notes=notes,
        current=current,
        settled=[last_message.get(id(piece)) for piece in selected.settled],
    )
    return request, layout


def _has_stray_system_message(api: Api, selected: Selected, messages: list[Json]) -> bool:
    """Return whether a cut left a system message first, or directly after an answer.

    Anthropic accepts a system message only after a user message.
    """
    if api != ANTHROPIC or not selected.edited:
        return False
    # The leading "assistant" makes a system message at the very start count too.
    roles = ["assistant", *(message.get("role") for message in messages)]
    return ("assistant", "system") in pairwise(roles)


def _drop_invalidated_thinking(
    request: Json, selected: Selected, target: Target, counts: list[CountedContent]
) -> None:
    """Keep an edited request acceptable to a model that refuses signed thinking after an edit."""
    if selected.edited and limits_of(target.provider, target.model).binds_thinking:
        has_signed_thinking = any(content.signed_tokens for content in counts)
        request_settings.drop_stale_thinking(request, signed=has_signed_thinking)


def _cache_for_anthropic(
    request: Json, layout: _Layout, selected: Selected, target: Target, counts: list[CountedContent]
) -> set[int]:
    """Add Anthropic's cache breakpoints, and return the `id()` of each message that was changed."""
    if selected.on_wire:
        rule = cache_of(target.provider, target.model)
        if rule.writes != "breakpoints":
            return set()
        # Our count can be half of the provider's, so a prompt is skipped only if it is far too short to be cached.
        tokens = sum([content.receipt.tokens for content in counts])
        if 2 * tokens < rule.min_tokens and not target.cache_lifetime:
            return set()

    is_in_tool_loop = len(layout.current) > 1
    points = reuse_points(
        last=len(layout.messages) - 1 if layout.messages else None,
        before_notes=layout.indexes_before(*layout.notes),
        reads_past_notes=not layout.notes or is_in_tool_loop,
        settled=layout.indexes_of(*layout.settled),
        earlier=layout.indexes_of(*layout.history[-1:], *layout.demonstrations[-1:]),
    )
    has_markers = any(content.marked for content in counts)
    return mark_anthropic(request, points, ttl=target.cache_lifetime, marked=has_markers)


def _cache_for_openai(
    request: Json, layout: _Layout, selected: Selected, target: Target, counts: list[CountedContent]
) -> set[int]:
    """Add OpenAI's cache lifetime and breakpoints, and return the `id()` of each message that was changed."""
    rule = cache_of(target.provider, target.model)
    request_settings.ask_for_lifetime(request, target.cache_lifetime, rule)
    if rule.writes != "end":
        return set()
    if any(content.marked and target.api in content.apis for content in counts):
        # The application places its own breakpoints.
        return set()
    if selected.on_wire and not selected.edited:
        # The provider's own breakpoint, at the end, is enough for a history that only grows.
        return set()

    before_notes = layout.indexes_before(*layout.notes)
    # These models read from any earlier breakpoint, so only the place where clearing now ends needs one.
    end_of_clearing = layout.indexes_of(*layout.settled[-1:])
    changing_messages = layout.history + layout.notes + layout.current
    end_of_stable_prefix = layout.indexes_before(*changing_messages[:1])
    indexes = before_notes + end_of_clearing + end_of_stable_prefix
    return mark_openai(layout.messages, indexes, responses=target.api == RESPONSES)


def _refuses_markers(target: Target, pieces: list[Piece]) -> bool:
    """Return whether a Chat request must go without Anthropic's cache markers.

    Gateways accept them, and OpenAI does not. If the model is not known, they go when content has to be translated
    from Anthropic's format.
    """
    if target.model:
        return target.model.startswith(_OPENAI_MODEL_PREFIXES)
    return any(piece.counted and piece.counted.apis == {ANTHROPIC} for piece in pieces)
