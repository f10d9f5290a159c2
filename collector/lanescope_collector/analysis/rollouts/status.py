"""Says where a rollout stands: what its policies saved, whether the candidate does harm, and what to do next."""

from datetime import datetime
from typing import Literal

import msgspec
import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict, replace

from lanescope.rollouts.stage import Stage
from lanescope.telemetry.records import JOINED_MIDWAY
from lanescope_collector.analysis.queries import Scope, render
from lanescope_collector.analysis.rollouts import cohort, guards
from lanescope_collector.analysis.rollouts.guards import DEFAULT_MARGIN, RATE_MARGIN, Guard, Verdict
from lanescope_collector.analysis.rollouts.savings import Saving, savings
from lanescope_collector.analysis.traffic import from_ns
from lanescope_collector.analysis.trends.intervals import MIN_UNITS
from lanescope_collector.analysis.trends.measures import measure_of
from lanescope_collector.store.reader import Reader
from lanescope_collector.wording import count

FIRST_SHARE = 0.1
EVEN_SHARE = 0.5
HISTORY_POINTS = 40
MAX_STRAY_SHARE = 0.2
State = Literal["in shadow", "running", "stopped", "promoted"]


class Trial(Struct, frozen=True, kw_only=True):
    """One candidate against one live policy."""

    rollout_id: str
    candidate_release: str
    live_release: str | None  # None if the other arm's requests go unchanged.
    share: float
    state: State
    service: str | None = None
    simulated: bool = False

    def in_words(self) -> str:
        other_arm = self.live_release or "unchanged requests"
        where = f" in {self.service}" if self.service else ""
        label = " (simulated)" if self.simulated else ""
        states = {
            "in shadow": f"is in shadow beside {other_arm}",
            "running": f"has {100 * self.share:g}% of conversations, against {other_arm}",
            "stopped": f"was tried against {other_arm}, and stopped",
            "promoted": f"was tried against {other_arm}, and promoted",
        }
        return f"{self.candidate_release}{where}{label} {states[self.state]}."


class Status(Struct, frozen=True, kw_only=True):
    trial: Trial
    verdict: Verdict
    message: str
    next_step: str | None  # A command, or None if there is nothing to do but wait.
    live_conversations: int
    candidate_conversations: int
    waiting_conversations: int  # These began too recently to count yet.
    more_needed: int | None
    guards: list[Guard]
    savings: list[Saving]
    notes: list[str]

    def conversations_in_words(self) -> str:
        sentence = (
            f"{count(self.live_conversations, 'conversation')} in the live arm, "
            f"and {self.candidate_conversations:,} in the candidate's."
        )
        if self.waiting_conversations:
            sentence += f" {self.waiting_conversations:,} more began too recently to count yet."
        return sentence


def trial_of(stage: Stage) -> Trial:
    """Return the trial that a rollout file with a candidate describes."""
    assert stage.candidate
    return Trial(
        rollout_id=stage.rollout_id,
        candidate_release=stage.candidate.release,
        live_release=stage.live.release if stage.live else None,
        share=stage.share or 0,
        state="running" if stage.share else "in shadow",
    )


def trials(reader: Reader, scope: Scope | None = None) -> list[Trial]:
    """Return the rollouts that the store has seen, the latest first, as they were at their last requests."""
    found = []
    for row in reader.rows(render("rollouts", _both_arms(scope))):
        row["state"] = "running" if row["share"] else "in shadow"
        if row["was_promoted"]:
            row["state"] = "promoted"
        elif row["has_ended"] or (row["largest_share"] and not row["share"]):
            row["state"] = "stopped"
        found.append(msgspec.convert(row, Trial))
    return found


def status(
    reader: Reader,
    trial: Trial,
    scope: Scope | None = None,
    *,
    margin: float = DEFAULT_MARGIN,
    now: datetime | None = None,
) -> Status:
    scope = _both_arms(scope, trial)
    units = cohort.read_units(reader, scope, trial.rollout_id)
    counted = cohort.old_enough(units, now)
    samples = cohort.samples_of(counted)
    judgement = guards.judge(samples, margin)
    live_units = int((counted["arm"] == "live").sum())
    candidate_units = len(counted) - live_units
    more_needed = None
    if judgement.verdict == "too_early" and 0 < trial.share < 1:
        if min(live_units, candidate_units) < MIN_UNITS:
            more_needed = max(1, guards.fewest_needed(trial.share) - len(counted))
        growth = guards.growth_needed(samples, margin)
        if growth:
            more_needed = max(more_needed or 1, _round(len(counted) * (growth - 1)))
    message = _message(trial, judgement, more_needed, margin)
    if judgement.verdict != "harm" and (problem := _why_arms_are_mixed(reader, scope, trial)):
        # Both arms then serve the same conversations, so a guard would find no difference whatever the policy did.
        judgement = guards.Judgement(verdict="too_early", guards=[])
        more_needed = None
        message = problem
    return Status(
        trial=trial,
        verdict=judgement.verdict,
        message=message,
        next_step=_next_step(trial, judgement.verdict),
        live_conversations=live_units,
        candidate_conversations=candidate_units,
        waiting_conversations=len(units) - len(counted),
        more_needed=more_needed,
        guards=judgement.guards,
        savings=savings(reader, scope, rollout_id=trial.rollout_id),
        notes=_notes(trial, units),
    )


def history(reader: Reader, trial: Trial, scope: Scope | None = None) -> pd.DataFrame:
    """Return each guard as it stood after more and more conversations, in the order that they began."""
    counted = cohort.old_enough(cohort.read_units(reader, _both_arms(scope, trial), trial.rollout_id))
    rows = []
    for size in np.unique(np.linspace(0, len(counted), HISTORY_POINTS + 1).round().astype(int)):
        for guard in guards.judge(cohort.samples_of(counted.head(size))).guards:
            began = from_ns(counted["first_ns"].iloc[size - 1])
            rows.append({"conversations": size, "time": began, **asdict(guard)})
    return pd.DataFrame(rows, columns=["conversations", "time", *Guard.__struct_fields__]).dropna(
        subset="low"
    )


def guard_rows(found: Status) -> list[dict[str, str]]:
    """Return the guards as the rows of a table for people."""
    verdicts = {"harm": "harm", "too_early": "too early", "no_harm": "no harm"}
    rows = []
    for guard in found.guards:
        measure = measure_of(guard.figure)
        interval = "too little data"
        if guard.low is not None:
            interval = f"{measure.format_change(guard.low)} to {measure.format_change(guard.high)}"
        limit = -guard.margin if measure.higher_is_better else guard.margin
        rows.append(
            {
                "guard": measure.label,
                "live": measure.format(guard.live),
                "candidate": measure.format(guard.candidate),
                "difference": interval,
                "margin": measure.format_change(limit),
                "verdict": verdicts[guard.verdict],
            }
        )
    return rows


def _both_arms(scope: Scope | None, trial: Trial | None = None) -> Scope:
    """Return the scope without the filters that would keep only one arm, and narrowed to the trial's service."""
    scope = replace(scope or Scope(), releases=(), shadow=False)
    return replace(scope, services=(trial.service,)) if trial and trial.service else scope


def _why_arms_are_mixed(reader: Reader, scope: Scope, trial: Trial) -> str | None:
    """Return a message if too many calls were given an arm apart from their conversation, and otherwise None."""
    query = render("rollout_strays", scope, rollout_id=trial.rollout_id, joined_midway=JOINED_MIDWAY)
    (totals,) = reader.rows(query)
    if totals["strays"] <= MAX_STRAY_SHARE * totals["calls"]:
        return None
    return (
        f"Harm cannot be told: {totals['strays']:,} of {count(totals['calls'], 'call')} could not be matched "
        "to the rest of their conversation, and were given arms of their own. "
        "Name each conversation, with conversation= in Python or the header x-lanescope-conversation."
    )


def _message(trial: Trial, judgement: guards.Judgement, more_needed: int | None, margin: float) -> str:
    if judgement.verdict == "harm":
        harmed = [_harm_in_words(guard) for guard in judgement.guards if guard.verdict == "harm"]
        return f"Harm: {'; '.join(harmed)}."
    if judgement.verdict == "no_harm":
        return (
            f"No harm larger than {100 * RATE_MARGIN:g} points in a rate, "
            f"or than {100 * margin:g}% in calls, cost or a score."
        )
    if trial.state in ("stopped", "promoted"):
        return "It ended too early to tell whether it did harm."
    if not 0 < trial.share < 1:
        return "Too early to tell whether it does harm. That takes conversations in both arms."
    if more_needed is None:
        return "Too early to tell whether it does harm. A guard has too little data in one arm to say for how long."
    return (
        f"Too early to tell whether it does harm. That needs about {count(more_needed, 'more conversation')}."
    )


def _harm_in_words(guard: Guard) -> str:
    measure = measure_of(guard.figure)
    return f"{guard.figure} is {measure.format(guard.candidate)}, against {measure.format(guard.live)}"


def _next_step(trial: Trial, verdict: Verdict) -> str | None:
    if trial.state in ("stopped", "promoted"):
        return None
    if verdict == "harm":
        return "lanescope rollout stop"
    if verdict == "no_harm":
        return "lanescope rollout promote"
    if trial.share == 0:
        return f"lanescope rollout set --share {FIRST_SHARE}"
    if trial.share == 1:
        return f"lanescope rollout set --share {EVEN_SHARE}"
    return None


def _notes(trial: Trial, units: pd.DataFrame) -> list[str]:
    notes = []
    if trial.live_release == trial.candidate_release:
        notes.append(
            f"Both policies have the release name {trial.live_release}. These figures keep them apart by arm."
        )
    if alone := units["stands_alone"].sum():
        notes.append(
            f"{count(alone, 'request')} named no conversation, and each got an arm of its own. "
            "If they belong to conversations, name those, or the arms will alternate and the cache will miss."
        )
    return notes


def _round(conversations: float) -> int:
    """Round an estimate to two significant digits."""
    return int(float(f"{conversations:.2g}"))
