"""Runs simulated rollouts on real task outcomes, and counts how often the guards stop each.

    python -m benchmarks.rollouts masking.csv [TRIALS]

The file has the columns agent, arm, task, cost_usd, calls and solved. In each trial the tasks come in a random order,
each goes to one arm at random, and the guards are checked after every ten.
"""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from random import Random

from lanescope_collector.analysis.rollouts.guards import ArmSamples, judge
from lanescope_collector.analysis.trends.intervals import Sample

SEED = 20261231
LOOK_EVERY = 10
FIGURES = {
    "calls_per_conversation": "calls",
    "cost_per_conversation_usd": "cost_usd",
    "score:solved": "solved",
}
# One run's value of each figure.
Outcome = dict[str, float]
# For each agent and arm, the outcome of each task.
Outcomes = dict[tuple[str, str], dict[str, Outcome]]


def read_outcomes(path: Path) -> Outcomes:
    outcomes: Outcomes = defaultdict(dict)
    with path.open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            outcome = {figure: float(row[column]) for figure, column in FIGURES.items()}
            outcomes[row["agent"], row["arm"]][row["task"]] = outcome
    return outcomes


def stopped_after(
    live: dict[str, Outcome], candidate: dict[str, Outcome], share: float, rng: Random
) -> int | None:
    """Return after how many conversations one trial was stopped for harm, or None if it never was."""
    tasks = sorted(live)
    rng.shuffle(tasks)
    samples = dict.fromkeys(FIGURES, ArmSamples(Sample(), Sample()))
    for number, task in enumerate(tasks, start=1):
        is_candidate = rng.random() < share
        for figure, value in (candidate if is_candidate else live)[task].items():
            unit = Sample(n=1, a=value, b=1, aa=value**2, ab=value, bb=1)
            sums = samples[figure]
            if is_candidate:
                samples[figure] = sums._replace(candidate=sums.candidate + unit)
            else:
                samples[figure] = sums._replace(live=sums.live + unit)
        if number % LOOK_EVERY == 0 and judge(samples).verdict == "harm":
            return number
    return None


def stops(
    outcomes: Outcomes, agent: str, arms: tuple[str, str], trials: int, share: float = 0.5
) -> list[int]:
    """Return when each trial that was stopped was stopped. `arms` names the live arm, and then the candidate."""
    rng = Random(SEED)
    live, candidate = (outcomes[agent, arm] for arm in arms)
    results = (stopped_after(live, candidate, share, rng) for _ in range(trials))
    return [result for result in results if result is not None]


def main() -> None:
    outcomes = read_outcomes(Path(sys.argv[1]))
    trials = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
    for agent, arm in outcomes:
        for live in dict.fromkeys([arm, "whole"]):
            for share in (0.5, 0.1):
                stopped = stops(outcomes, agent, (live, arm), trials, share)
                median = f", after a median of {statistics.median(stopped):.0f}" if stopped else ""
                print(
                    f"{agent}: {arm} against {live}, share {share}: {len(stopped)} of {trials} stopped{median}"
                )


if __name__ == "__main__":
    main()
