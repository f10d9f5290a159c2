"""Writes a starting policy from what observed calls needed."""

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

# The output tokens that are left for the answer, above a thinking budget.
ANSWER_ROOM = 1024
ANSWER_HEADROOM = 1.1
WINDOW_HEADROOM = 1.25
MIN_WINDOW = 256


def observed_policy(
    traffic: Traffic,
    model: str | None = None,
    window: int | None = None,
    clear_when: Literal["pays", "full"] = "pays",
) -> str:
    """Return a policy that suits the calls, as TOML. `model` defaults to the one that took most input."""
    rows = traffic.reader.rows(render("observed_needs", traffic.scope))
    if not rows:
        message = "there are no model calls to write a policy from. Name a model with --model."
        raise LanescopeError("too_little_data", message)
    models = traffic.reader.store.models()
    model = model or rows[0]["model"]
    calls = sum(row["calls"] for row in rows)
    longest_answer = max(row["longest_answer"] for row in rows)
    thinking_budget = max(row["thinking_budget"] for row in rows)
    peak_input = max(row["peak_input"] for row in rows)

    summary = (
        f"# From {count(calls, 'observed call')}. The largest input was {peak_input:,} tokens "
        f"and the longest answer {longest_answer:,}."
    )
    needed_output = ANSWER_HEADROOM * longest_answer
    if thinking_budget:
        summary += f" The largest thinking budget was {thinking_budget:,}."
        needed_output = max(needed_output, thinking_budget + ANSWER_ROOM)
    output = round_up(needed_output)
    lines = [summary]
    if not window and not models.limits_of(None, model).context_window:
        window = max(MIN_WINDOW, 2 * output, round_up(WINDOW_HEADROOM * (peak_input + output)))
        lines.append(
            "# The model's window is not known, so this is only what those calls needed. Put the real one in."
        )
    lines.append(starter_policy(model, window, models, output=output, clear_when=clear_when))
    return "\n".join(lines)


def unchanged_policy(traffic: Traffic) -> str:
    """Return a policy, as TOML, that edits observed calls only where they would not fit."""
    # This matches the starter policy's [clear] section, from its comment to the next blank line.
    clear_section = r"# Old tool results.*?\n\n"
    return re.sub(clear_section, "", observed_policy(traffic), count=1, flags=re.DOTALL)


def current_policy(traffic: Traffic) -> tuple[Policy, bool]:
    """Return one service's policy, and whether it is a recorded one."""
    if recorded := latest_policy(traffic):
        return recorded, True
    return policy_text.from_toml(unchanged_policy(traffic)), False
