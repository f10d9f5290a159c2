"""Checks a compiled request against the route's limits, and plans the one repair."""

import hashlib

from msgspec import Struct

from lanescope.content.messages import Api
from lanescope.content.offer import Offer
from lanescope.content.wire import Json, to_bytes
from lanescope.providers.render import render
from lanescope.selection.candidate import TokenCount
from lanescope.selection.manifest import Decision, Manifest
from lanescope.selection.policy import Policy


class Compiled(Struct):
    request: Json
    receipt: TokenCount  # Bound to the request's bytes.
    extra_tokens: int
    extra_tools: int
    extra_bytes: int

    def problem(self) -> str | None:
        excess = {
            "tokens over the input limit": self.extra_tokens,
            "tools over max_tools": self.extra_tools,
            "bytes over max_request_bytes": self.extra_bytes,
        }
        return " and ".join(f"{amount:,} {what}" for what, amount in excess.items() if amount > 0) or None


def compile_request(offer: Offer, policy: Policy, manifest: Manifest, api: Api, settings: Json) -> Compiled:
    selected = offer.resolve(manifest)
    request = render(selected, api, policy.output_cap, settings)
    data, counter = to_bytes(request, "the request"), offer.receipts.counter
    tokens = counter.count_request(request, api, selected.media_tokens)
    tools = len(request.get("tools", ()))
    return Compiled(
        request,
        TokenCount(tokens, counter.method, counter.release, hashlib.sha256(data).hexdigest()),
        tokens - policy.input_limit,
        0 if policy.max_tools is None else tools - policy.max_tools,
        0 if policy.max_request_bytes is None else len(data) - policy.max_request_bytes,
    )


def plan_repair(offer: Offer, manifest: Manifest, over: Compiled) -> set[str]:
    """The optional items to remove: the last admitted go first, and a history loses its old end."""
    units: dict[int, list[Decision]] = {}
    fixed = {d.turn for c, d in zip(offer.candidates, manifest.decisions, strict=True) if c.required}
    for decision in manifest.decisions:
        if decision.reason is None and decision.turn not in fixed:
            units.setdefault(decision.turn, []).append(decision)
    sizes = offer.sizes(manifest) if over.extra_bytes > 0 else {}
    tokens, tools, data = over.extra_tokens, over.extra_tools, over.extra_bytes
    removed: set[str] = set()

    def remove(unit: list[Decision]) -> None:
        nonlocal tokens, tools, data
        removed.update(decision.id for decision in unit)
        tokens -= sum(decision.tokens for decision in unit)
        tools -= sum(decision.lane == "tools" for decision in unit)
        data -= sum(sizes.get(decision.id, 0) for decision in unit)

    last_first = [units[turn] for turn in sorted(units, reverse=True)]
    for unit in last_first:
        if tools > 0 and unit[0].lane == "tools":
            remove(unit)
    for unit in last_first:
        # One token of slack for each removal: text can tokenize differently where two items meet.
        if (data > 0 or (over.extra_tokens > 0 and tokens + len(removed) > 0)) and unit[0].id not in removed:
            remove(unit)
    return removed
