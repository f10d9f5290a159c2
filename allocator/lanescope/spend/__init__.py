"""Budgets that are checked before each call: one for an agent's run, and a ledger of limits for tenants."""

from lanescope.models.prices import Price
from lanescope.spend.holds import Balance, BudgetExhausted, Hold
from lanescope.spend.ledger import Ledger
from lanescope.spend.run import RunBudget, RunOutcome

__all__ = ["Balance", "BudgetExhausted", "Hold", "Ledger", "Price", "RunBudget", "RunOutcome"]
