"""This package answers questions about recorded traffic.

Each function takes a Reader from `lanescope_collector.connect`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lanescope_collector.analysis.findings.run import doctor
    from lanescope_collector.analysis.inspection.explanation import explain
    from lanescope_collector.analysis.queries import Scope
    from lanescope_collector.analysis.rollouts.savings import savings
    from lanescope_collector.analysis.spending.caches import cache_summary
    from lanescope_collector.analysis.spending.costs import cost
    from lanescope_collector.analysis.tokens.report import reserve_advice, token_error
    from lanescope_collector.analysis.trends.releases import compare, scores_by_drops
    from lanescope_collector.analysis.whatif.from_settings import AgentSettings
    from lanescope_collector.analysis.whatif.replay import replay
    from lanescope_collector.analysis.whatif.search import tune

__all__ = [
    "AgentSettings", "Scope", "cache_summary", "compare", "cost", "doctor", "explain",
    "replay", "reserve_advice", "savings", "scores_by_drops", "token_error", "tune",
]  # fmt: skip
_MODULES = {
    "AgentSettings": "whatif.from_settings",
    "Scope": "queries",
    "cache_summary": "spending.caches",
    "compare": "trends.releases",
    "cost": "spending.costs",
    "doctor": "findings.run",
    "explain": "inspection.explanation",
    "replay": "whatif.replay",
    "reserve_advice": "tokens.report",
    "savings": "rollouts.savings",
    "scores_by_drops": "trends.releases",
    "token_error": "tokens.report",
    "tune": "whatif.search",
}


def __getattr__(name: str) -> Any:
    # Modules load on first use, because the server needs only the rollups and should not wait for pandas.
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
