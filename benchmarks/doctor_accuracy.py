"""How often `doctor` names a planted fault, and how often it cries wolf. All of this traffic is simulated.

python -m benchmarks.doctor_accuracy [WORKLOADS] [SEED]
"""

import sys
import tempfile
from pathlib import Path
from random import Random

from msgspec.structs import replace

from lanescope_cli.demo.simulator import simulate
from lanescope_cli.demo.workloads import Fault, Workload
from lanescope_collector.analysis import doctor
from tests.traces import Filled

MODEL = "gpt-5-mini"
SUBJECTS = {
    "lane_starvation": "evidence",
    "stranded_capacity": "memory",
    "oversized_item": "memory",
    "duplicate_content": "evidence",
    "required_overflow": "attachment",
    "counter_drift": MODEL,
    "framing_offset": MODEL,
    "suspected_truncation": MODEL,
    "reserve_exhausted": "output",
    "reserve_oversized": "output",
    "prefix_break": "system",
    "cache_expiry": MODEL,
    "prefix_too_short": MODEL,
    "budget_exhaustion": "run",
}


def healthy(rng: Random, requests: int = 400) -> Workload:
    sizes = {
        "scale": rng.uniform(0.6, 2),
        "noise": rng.uniform(0.001, 0.004),
        "mishaps": rng.uniform(0, 0.015),
    }
    return Workload(service="app", model=MODEL, requests=requests, **sizes)


def faulty(kind: str, rng: Random, requests: int = 400, share: float | None = None) -> Workload:
    """The fault hits its share of requests at random or, half the time, all of them from some moment on."""
    workload = healthy(rng, requests)
    share = share or rng.uniform(0.1, 1)
    size = rng.uniform(1.05, 1.5) if kind == "counter_drift" else rng.uniform(50, 1000)
    when = {"share": share} if rng.random() < 0.5 else {"start": 1 - share}
    if kind == "prefix_too_short":
        return replace(workload, scale=rng.uniform(0.1, 0.2))
    if kind == "reserve_oversized":
        change = {
            "release": "app-v2",
            "reserves": {"output": round(workload.scale * rng.uniform(13_500, 15_000))},
        }
        return replace(workload, faults=(Fault(kind, start=1 - max(share, 0.2), policy=change),))
    return replace(workload, faults=(Fault(kind, size=size, **when),))


def main(count: int = 200, seed: int = 2026) -> None:
    named = extra = alarms = 0
    for number in range(count):
        rng = Random(f"{seed}/{number}")
        kind = list(SUBJECTS)[number // 2 % len(SUBJECTS)]
        workload = faulty(kind, rng) if number % 2 else healthy(rng)
        with tempfile.TemporaryDirectory() as folder:
            filled = Filled(Path(folder))
            filled.add(simulate(workload, seed=f"{seed}/{number}", start=1.79e9))
            found = [(finding.kind, finding.subject) for finding in doctor(filled.reader)]
        expected = [(kind, SUBJECTS[kind])] * (number % 2)
        named += bool(expected) and expected[0] in found
        extra += bool(expected and set(found) - set(expected))
        alarms += bool(found and not expected)
        if found != expected:
            print(
                f"  {number}: {workload.faults or 'no fault'} at scale {workload.scale:.1f} gave {found}",
                flush=True,
            )
    print(
        f"{named} of {count // 2} faults named; {extra} had another finding too; {alarms} of {count // 2} healthy flagged"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
