"""The budgets of single conversations. They are kept in the proxy's memory, so a restart begins them again."""

from collections import OrderedDict
from collections.abc import Mapping

from msgspec import Struct

from lanescope.errors import InvalidInput
from lanescope.intercept.requests import Caller
from lanescope.spend import RunBudget
from lanescope.spend.amounts import to_units
from lanescope_collector.proxy.callers import OWN_PREFIX

MAX_CONVERSATIONS = 100_000
TOKENS_HEADER = OWN_PREFIX + "budget-tokens"
USD_HEADER = OWN_PREFIX + "budget-usd"
# A conversation is known by its service, its tenant and its id.
_Key = tuple[str, str | None, str | None]


class ConversationLimits(Struct, frozen=True):
    """The most that one conversation may spend. Each limit that is set applies."""

    tokens: int | None = None
    usd: str | None = None

    def __post_init__(self) -> None:
        if self.tokens is not None:
            to_units(self.tokens, "tokens")
        if self.usd is not None:
            to_units(self.usd, "nanousd")

    @property
    def is_set(self) -> bool:
        return self.tokens is not None or self.usd is not None


class _Conversation:
    """One conversation's budgets, by where each limit was set and by its unit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.budgets: dict[tuple[str, str], RunBudget] = {}

    def set_limits(self, source: str, limits: ConversationLimits) -> None:
        if limits.tokens is not None:
            budget = self.budgets.setdefault((source, "tokens"), RunBudget(0, id=self._name))
            budget.set_limit(tokens=limits.tokens)
        if limits.usd is not None:
            budget = self.budgets.setdefault((source, "usd"), RunBudget(usd=0, id=self._name))
            budget.set_limit(usd=limits.usd)


class ConversationBudgets:
    """Finds the budgets of each call's conversation. Only the event loop uses it.

    A subagent shares its parent's budgets. So do all of a service's and a tenant's calls that name no conversation.
    """

    def __init__(self, limits: ConversationLimits) -> None:
        self._limits = limits
        self._conversations: OrderedDict[_Key, _Conversation] = OrderedDict()

    def of(self, service: str, caller: Caller, headers: Mapping[str, str]) -> tuple[RunBudget, ...]:
        """Return the budgets that a call is charged to. A header adds a budget, and cannot raise the proxy's own."""
        asked = _asked_limits(headers)
        key = (service, caller.tenant, caller.conversation)
        parent_key = (service, caller.tenant, caller.parent_conversation or caller.conversation)
        conversation = self._conversations.get(key) or self._conversations.get(parent_key)
        if conversation is None:
            if not asked.is_set and not self._limits.is_set:
                return ()
            conversation = _Conversation(caller.parent_conversation or caller.conversation or service)
            conversation.set_limits("flag", self._limits)
        conversation.set_limits("header", asked)
        self._remember(parent_key, conversation)
        self._remember(key, conversation)
        return tuple(conversation.budgets.values())

    def _remember(self, key: _Key, conversation: _Conversation) -> None:
        self._conversations[key] = conversation
        self._conversations.move_to_end(key)
        if len(self._conversations) > MAX_CONVERSATIONS:
            self._conversations.popitem(last=False)


def _asked_limits(headers: Mapping[str, str]) -> ConversationLimits:
    tokens = headers.get(TOKENS_HEADER)
    try:
        return ConversationLimits(tokens=None if tokens is None else int(tokens), usd=headers.get(USD_HEADER))
    except ValueError:
        message = f"{TOKENS_HEADER} takes a whole number, and {USD_HEADER} an amount such as 2.50."
        raise InvalidInput("invalid_amount", message) from None
