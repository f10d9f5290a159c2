"""Checks a compiled request against the route's limits, and plans the one repair."""

from msgspec import Struct

from lanescope.content.offer import Offer
from lanescope.content.receipts import Receipts
from lanescope.content.selected import Selected
from lanescope.content.wire import Json, to_bytes
from lanescope.prompts.parts import Api
from lanescope.providers.render import Rendered
from lanescope.providers.settings import CONTENT_KEYS, HIDDEN_INPUT_KEYS
from lanescope.selection.manifest import Decision, Manifest
from lanescope.selection.policy import Policy


class Measure(Struct, frozen=True):
    counted_tokens: int  # By the counter.
    schema_tokens: int
    old_thinking_tokens: int  # Of earlier turns, which some models leave out.
    unmeasured: int  # The parts whose size only the provider knows.
    tools: int
    data: bytes  # The request, as JSON.


class Excess(Struct, frozen=True):
    tokens: int
    tools: int
    bytes: int

    def problem(self) -> str | None:
        excess = {
            "tokens over the input limit": self.tokens,
            "tools over max_tools": self.tools,
            "bytes over max_request_bytes": self.bytes,
        }
        return " and ".join(f"{amount:,} {what}" for what, amount in excess.items() if amount > 0) or None


def measure(receipts: Receipts, selected: Selected, rendered: Rendered, api: Api) -> Measure:
    request = rendered.request
    counter = receipts.counter
    data = to_bytes(request, "the request")
    tools = [piece.counted for piece in selected.sections.get("tools", ()) if piece.counted]
    media = sum(
        [piece.counted.media_tokens for each in selected.sections.values() for piece in each if piece.counted]
    )
    parts = _sum_of_parts(receipts, rendered, api) if counter.additive else None
    tokens = counter.count_request(request, api, media) if parts is None else media + parts
    schemas = sum(tool.receipt.tokens for tool in tools)
    loaded = sum(not tool.deferred for tool in tools)
    thinking = sum(
        [each.counted.signed_tokens for each in selected.sections.get("history", ()) if each.counted]
    )
    unmeasured = sum([not each.measured for each in rendered.counted.values()])
    return Measure(
        counted_tokens=tokens,
        schema_tokens=schemas,
        old_thinking_tokens=thinking,
        unmeasured=unmeasured + any(map(request.get, HIDDEN_INPUT_KEYS)),
        tools=loaded,
        data=data,
    )


def _sum_of_parts(receipts: Receipts, rendered: Rendered, api: Api) -> int:
    """Without media. Only what rendering has changed is counted again, and that too is remembered."""
    request = rendered.request
    known = rendered.counted
    given = request.get("messages", request.get("input"))
    bodies: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else list(given or ())
    if system := request.get("system") or request.get("instructions"):
        bodies.insert(0, {"role": "system", "content": system})
    messages = [
        known.get(id(body)) or receipts.count("message", to_bytes(body, ""), "a message", 1)
        for body in bodies
    ]
    start = max((index for index, each in enumerate(messages) if each.restarts), default=0)
    parts = [each for each in messages[:start] if each.role == "system"] + messages[start:]
    parts += [
        known.get(id(body)) or receipts.count("tool", to_bytes(body, ""), "a tool")
        for body in request.get("tools", ())
    ]
    # A deferred tool counts as nothing, and still shows the counter that there are tools.
    rest = {key: value for key, value in request.items() if key not in CONTENT_KEYS}
    rest["tools"] = [{"name": "any", "defer_loading": True}] * ("tools" in request)
    return receipts.counter.count_request(rest, api, 0) + sum(
        [each.receipt.tokens - each.media_tokens for each in parts]
    )


def excess(size: Measure, tokens: int, policy: Policy) -> Excess:
    return Excess(
        tokens - policy.input_limit,
        0 if policy.max_tools is None else size.tools - policy.max_tools,
        0 if policy.max_request_bytes is None else len(size.data) - policy.max_request_bytes,
    )


def plan_repair(offer: Offer, manifest: Manifest, over: Excess) -> set[str]:
    """The optional items to remove: the last admitted go first, and a history loses its old end."""
    units: dict[int, list[Decision]] = {}
    pairs = list(zip(offer.candidates, manifest.decisions, strict=True))
    fixed = {decision.turn for candidate, decision in pairs if candidate.required}
    for decision in manifest.decisions:
        if decision.reason is None and decision.turn not in fixed:
            units.setdefault(decision.turn, []).append(decision)
    sizes = offer.sizes(manifest) if over.bytes > 0 else {}
    tokens = over.tokens
    tools = over.tools
    data = over.bytes
    removed: set[str] = set()

    def remove(unit: list[Decision]) -> None:
        nonlocal tokens, tools, data
        removed.update(decision.id for decision in unit)
        tokens -= sum(decision.tokens for decision in unit)
        tools -= sum(decision.lane == "tools" for decision in unit)
        data -= sum(sizes.get(decision.id, 0) for decision in unit)

    last_first = [units[turn] for turn in sorted(units, reverse=True)]
    for unit in last_first:
        if tools > 0 and unit[0].lane == "tools" and unit[0].tokens:
            remove(unit)
    for unit in last_first:
        # One token of slack for each removal: text can tokenize differently where two items meet.
        if (data > 0 or (over.tokens > 0 and tokens + len(removed) > 0)) and unit[0].id not in removed:
            remove(unit)
    # A question goes with the last of its answers.
    sent = [
        (candidate, candidate.step)
        for candidate, decision in pairs
        if candidate.step and decision.reason is None
    ]
    question = None
    answers = list[str]()
    for candidate, step in sent:
        if step.kind != "user":
            answers.append(candidate.id)
            continue
        if question and answers and not question.required and removed.issuperset(answers):
            removed.add(question.id)
        question = candidate
        answers = []
    return removed
