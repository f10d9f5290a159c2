"""Budgets that bind before a call is made: one for an agent's run, and ceilings that tenants share."""

from lanescope.models.prices import Price
from lanescope.spend.holds import Balance, BudgetExhausted, Hold
from lanescope.spend.ledger import Ledger
from lanescope.spend.run import RunBudget, RunOutcome

__all__ = ["Balance", "BudgetExhausted", "Hold", "Ledger", "Price", "RunBudget", "RunOutcome"]
