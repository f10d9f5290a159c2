"""Prices the prompts that a conversation did not send: as they were given, and as a policy in shadow fitted them.

Each kind of prompt goes through a cache model of its own. Only the difference from the modelled bill of the sent
prompt is kept, so that an error which both share cancels out.
"""

from typing import Any

from lanescope.models.rules import Models
from lanescope.prompts.slots import PromptSizes
from lanescope.prompts.tree import Node, common_prefix, upwards
from lanescope_collector.calls.bills import Biller, CacheEvidence, Draft
from lanescope_collector.calls.record import UNSENT_SIDES, StoredCall, UnsentPrompt


class _Sizes:
    """The size of any prompt of one conversation, in the provider's tokens.

    An item that was ever sent has the size that the provider's counts gave it. Any other is scaled from its estimate.
    Invariant: an item's size never changes once it is known, so equal prefixes always have equal sizes.
    """

    def __init__(self) -> None:
        self._by_digest: dict[int, int] = {}
        self._ends: dict[int, int] = {}  # The size of each prefix, by the id of its last node.
        self._counted_tokens = 0
        self._estimated_tokens = 0

    def learn(self, tip: Node, sizes: PromptSizes) -> None:
        """Take the sizes of the items that a call added."""
        for node, tokens in zip(upwards(tip), reversed(sizes.sizes_from(sizes.kept)), strict=False):
            if node.item.digest not in self._by_digest:
                self._by_digest[node.item.digest] = tokens
                self._counted_tokens += tokens
                self._estimated_tokens += node.item.tokens

    def up_to(self, tip: Node | None) -> int:
        """Return the size of the prompt that ends at `tip`."""
        new_nodes = []
        total = 0
        for node in upwards(tip):
            if node.id in self._ends:
                total = self._ends[node.id]
                break
            new_nodes.append(node)
        scale = self._counted_tokens / self._estimated_tokens if self._estimated_tokens else 1
        for node in reversed(new_nodes):
            total += self._by_digest.setdefault(node.item.digest, round(scale * node.item.tokens))
            self._ends[node.id] = total
        return total


class UnsentPricer:
    """Follows one conversation. Its calls must be given in the order that they were sent."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._sizes = _Sizes()
        self._sent_biller = Biller(models)
        self._billers = {side: Biller(models) for side in UNSENT_SIDES}

    def price(self, call: StoredCall, sizes: PromptSizes) -> dict[str, Any]:
        """Return the call's columns for what its unsent prompts add."""
        assert call.tip
        assert call.input_tokens is not None
        self._sizes.learn(call.tip, sizes)
        sent = Draft(
            tip=call.tip,
            tokens=call.input_tokens,
            tokens_before=sizes.tokens_before,
            marks=None,
            unchanged=call.input_tokens,
        )
        evidence, sent_bill = self._sent_biller.as_recorded(call, sent, source=None)
        columns: dict[str, Any] = {}
        for side, biller in self._billers.items():
            prompt = call.unsent.get(side)
            if prompt is None or prompt.tip is None:
                # The call would have been the same on this side, and would have left the same in the cache.
                biller.bill(call, sent, evidence, asked=None)
                continue
            draft = self._draft(call, prompt, sent)
            bill = biller.bill(call, draft, evidence, self._asked_seconds(call, prompt, evidence))
            columns[f"{side}_extra_tokens"] = bill.tokens - sent_bill.tokens
            if bill.usd is not None and sent_bill.usd is not None:
                columns[f"{side}_extra_usd"] = bill.usd - sent_bill.usd
        return columns

    def _draft(self, call: StoredCall, prompt: UnsentPrompt, sent: Draft) -> Draft:
        tip = prompt.tip
        assert tip
        if tip.id == sent.tip.id and prompt.caching == call.caching:
            return sent
        unseen_tokens = sent.tokens - self._sizes.up_to(sent.tip)

        def tokens_before(items: int) -> int:
            end = next((node for node in upwards(tip) if node.depth <= items), None)
            return max(0, unseen_tokens + self._sizes.up_to(end))

        marks = [mark.items for mark in prompt.caching.breakpoints or ()]
        is_never_cached = (
            not marks and self._models.cache_of(call.provider, call.answered).writes == "breakpoints"
        )
        shared = common_prefix(tip, sent.tip)
        return Draft(
            tip=tip,
            tokens=tokens_before(tip.depth),
            tokens_before=tokens_before,
            is_recorded=False,
            marks=marks,
            unchanged=0 if is_never_cached or shared is None else tokens_before(shared.depth),
        )

    def _asked_seconds(self, call: StoredCall, prompt: UnsentPrompt, evidence: CacheEvidence) -> int:
        """Return the cache lifetime that an unsent prompt asks for."""
        if prompt.caching.longest == call.caching.longest:
            return evidence.lifetime_seconds
        return prompt.caching.longest or self._models.cache_of(call.provider, call.answered).lifetime_seconds
