"""Checks a rendered request against the model's limits, and plans the one repair that is tried."""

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


class RequestSize(Struct, frozen=True):
    """The size of a rendered request, by our own counter."""

    counted_tokens: int
    schema_tokens: int  # The part of the count that is tools.
    old_thinking_tokens: int  # The part that is thinking from earlier turns, which some models leave out.
    unmeasured: int  # How many parts have a size that only the provider knows.
    tools: int  # How many tools are loaded.
    data: bytes  # The request, as JSON.


class Excess(Struct, frozen=True):
    """How far a request is over each limit. A value of zero or less is within the limit."""

    tokens: int
    tools: int
    bytes: int

    def problem(self) -> str | None:
        """Describe the limits that are exceeded, or return None if there are none."""
        excess = {
            "tokens over the input limit": self.tokens,
            "tools over max_tools": self.tools,
            "bytes over max_request_bytes": self.bytes,
        }
        problems = [f"{amount:,} {what}" for what, amount in excess.items() if amount > 0]
        return " and ".join(problems) if problems else None


def measure(receipts: Receipts, selected: Selected, rendered: Rendered, api: Api) -> RequestSize:
    """Count a whole rendered request."""
    request = rendered.request
    data = to_bytes(request, "the request")
    media_tokens = 0
    for pieces in selected.sections.values():
        media_tokens += sum([piece.counted.media_tokens for piece in pieces if piece.counted])
    if receipts.counter.additive:
        tokens = media_tokens + _sum_of_parts(receipts, rendered, api)
    else:
        tokens = receipts.counter.count_request(request, api, media_tokens)
    tools = [piece.counted for piece in selected.sections.get("tools", ()) if piece.counted]
    history = [piece.counted for piece in selected.sections.get("history", ()) if piece.counted]
    unmeasured = sum([not counted.measured for counted in rendered.counted.values()])
    if any(request.get(key) for key in HIDDEN_INPUT_KEYS):
        unmeasured += 1
    return RequestSize(
        counted_tokens=tokens,
        schema_tokens=sum(tool.receipt.tokens for tool in tools),
        old_thinking_tokens=sum([message.signed_tokens for message in history]),
        unmeasured=unmeasured,
        tools=sum(not tool.deferred for tool in tools),
        data=data,
    )


def _sum_of_parts(receipts: Receipts, rendered: Rendered, api: Api) -> int:
    """Return the request's tokens without media. Only the parts that rendering changed are counted again."""
    request = rendered.request
    given = request.get("messages", request.get("input"))
    bodies: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else list(given or ())
    if system := request.get("system") or request.get("instructions"):
        bodies.insert(0, {"role": "system", "content": system})
    messages = []
    for body in bodies:
        counted = rendered.counted.get(id(body))
        if counted is None:
            # Media is subtracted below, so any count will do. Giving one keeps the counter from sizing it.
            counted = receipts.count("message", to_bytes(body, ""), "a message", media_tokens=1)
        messages.append(counted)

    # Before the last restart, the provider reads only the instructions.
    restart = max((index for index, message in enumerate(messages) if message.restarts), default=0)
    parts = [message for message in messages[:restart] if message.role == "system"]
    parts += messages[restart:]
    for body in request.get("tools", ()):
        counted = rendered.counted.get(id(body))
        if counted is None:
            counted = receipts.count("tool", to_bytes(body, ""), "a tool")
        parts.append(counted)

    settings = {key: value for key, value in request.items() if key not in CONTENT_KEYS}
    # A deferred tool counts as nothing, and still shows the counter that there are tools.
    settings["tools"] = [{"name": "any", "defer_loading": True}] if "tools" in request else []
    framing_tokens = receipts.counter.count_request(settings, api, 0)
    return framing_tokens + sum([part.receipt.tokens - part.media_tokens for part in parts])


def excess(size: RequestSize, tokens: int, policy: Policy) -> Excess:
    """Compare a request with the policy's limits. `tokens` is the best prediction of the provider's count."""
    return Excess(
        tokens=tokens - policy.input_limit,
        tools=0 if policy.max_tools is None else size.tools - policy.max_tools,
        bytes=0 if policy.max_request_bytes is None else len(size.data) - policy.max_request_bytes,
    )


def plan_repair(offer: Offer, manifest: Manifest, over: Excess) -> set[str]:
    """Return the ids of the optional candidates to remove, so that the request is within its limits.

    Those that were admitted last go first, so a history loses its oldest steps.
    """
    groups = _optional_groups(offer, manifest)
    bytes_by_id = offer.selected_bytes(manifest) if over.bytes > 0 else {}
    excess_tokens = over.tokens
    excess_tools = over.tools
    excess_bytes = over.bytes
    removed: set[str] = set()

    def remove(group: list[Decision]) -> None:
        nonlocal excess_tokens, excess_tools, excess_bytes
        removed.update(decision.id for decision in group)
        excess_tokens -= sum(decision.tokens for decision in group)
        excess_tools -= sum(decision.lane == "tools" for decision in group)
        excess_bytes -= sum(bytes_by_id.get(decision.id, 0) for decision in group)

    for group in groups:
        is_loaded_tool = group[0].lane == "tools" and group[0].tokens > 0
        if excess_tools > 0 and is_loaded_tool:
            remove(group)
    for group in groups:
        # Each removal gets one token of slack, because text can tokenize differently where two items meet.
        has_too_many_tokens = over.tokens > 0 and excess_tokens + len(removed) > 0
        if (has_too_many_tokens or excess_bytes > 0) and group[0].id not in removed:
            remove(group)
    return removed | _questions_left_unanswered(offer, manifest, removed)


def _optional_groups(offer: Offer, manifest: Manifest) -> list[list[Decision]]:
    """Return the selected optional candidates, grouped as they were admitted, with the last admitted first."""
    required_ranks = set()
    for candidate, decision in zip(offer.candidates, manifest.decisions, strict=True):
        if candidate.required:
            required_ranks.add(decision.turn)
    groups_by_rank: dict[int, list[Decision]] = {}
    for decision in manifest.decisions:
        if decision.reason is None and decision.turn not in required_ranks:
            groups_by_rank.setdefault(decision.turn, []).append(decision)
    return [groups_by_rank[rank] for rank in sorted(groups_by_rank, reverse=True)]


def _questions_left_unanswered(offer: Offer, manifest: Manifest, removed: set[str]) -> set[str]:
    """Return the ids of the optional questions of earlier turns whose answers are all in `removed`."""
    unanswered = set()
    question = None
    answer_ids: list[str] = []
    for candidate, decision in zip(offer.candidates, manifest.decisions, strict=True):
        if candidate.step is None or decision.reason is not None:
            continue
        if candidate.step.kind != "user":
            answer_ids.append(candidate.id)
            continue
        if question and answer_ids and not question.required and removed.issuperset(answer_ids):
            unanswered.add(question.id)
        question = candidate
        answer_ids = []
    return unanswered
