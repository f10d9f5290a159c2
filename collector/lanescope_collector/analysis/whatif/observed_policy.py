"""A starting policy from what observed calls needed."""

import re
from typing import Literal

from lanescope.errors import LanescopeError
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.findings.finding import round_up
from lanescope_collector.analysis.queries import render
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif import policy_text
from lanescope_collector.analysis.whatif.starter import starter_policy
from lanescope_collector.wording import count

ANSWER_ROOM = 1024  # Above a thinking budget.


def observed_policy(
    traffic: Traffic,
    model: str | None = None,
    window: int | None = None,
    clear_when: Literal["pays", "full"] = "pays",
) -> str:
    """As TOML. Left out, `model` is the one that took most input."""
    if not (rows := traffic.reader.rows(render("observed_needs", traffic.scope))):
        raise LanescopeError(
            "too_little_data", "there are no model calls to write a policy from. Name a model with --model."
        )
    models = traffic.reader.store.models()
    model = model or rows[0]["model"]
    answer, budget, peak = (
        max(row[name] for row in rows) for name in ("longest_answer", "thinking_budget", "peak_input")
    )
    output = round_up(max(1.1 * answer, budget + ANSWER_ROOM if budget else 0))
    lines = [
        f"# From {count(sum(row['calls'] for row in rows), 'observed call')}. The largest input was {peak:,} tokens "
        f"and the longest answer {answer:,}." + f" The largest thinking budget was {budget:,}." * bool(budget)
    ]
    if not window and not models.limits_of(None, model).context_window:
        window = max(256, 2 * output, round_up(1.25 * (peak + output)))
        lines.append(
            "# The model's window is not known, so this is only what those calls needed. Put the real one in."
        )
    return "\n".join([*lines, starter_policy(model, window, models, output, clear_when)])


def unchanged_policy(traffic: Traffic) -> str:
    """As TOML: one that edits observed calls only where they would not fit."""
    return re.sub(r"# Old tool results.*?\n\n", "", observed_policy(traffic), count=1, flags=re.DOTALL)


def current_policy(traffic: Traffic) -> tuple[Policy, bool]:
    """One service's policy, and whether it is a recorded one."""
    recorded = latest_policy(traffic)
    return recorded or policy_text.from_toml(unchanged_policy(traffic)), recorded is not None
