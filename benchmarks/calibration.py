"""The calibrated counter on real traffic: python -m benchmarks.calibration CALLS_FOLDER LOGS_FOLDER

CALLS_FOLDER is as for benchmarks.counters, and LOGS_FOLDER holds Claude Code's logs, compressed with gzip.
"""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from benchmarks.counters import UNSEEN_INPUT
from lanescope import Budgeter
from lanescope.providers.settings import CONTENT_KEYS
from tests.builders import starter
from tests.conftest import App
from tests.histories import recorded_calls


def first_calls(folder: Path) -> dict[str, list[float]]:
    """The prediction over the provider's count, from a Budgeter that has learned nothing."""
    ratios = defaultdict(list)
    rules = starter(window=10**6, without=["model", "clear"])
    for api in ("openai_chat", "openai_responses", "anthropic_messages"):
        for record in map(json.loads, (folder / f"{api}.jsonl").read_text().splitlines()):
            given = record["request"]
            counted = record["expected"]["input_total"]
            if counted and not UNSEEN_INPUT & set(record["tags"]):
                content = {
                    "system": given.get("system") or given.get("instructions"),
                    "tools": given.get("tools"),
                }
                context = Budgeter(rules).fit(given.get("messages") or given["input"], **content)
                getattr(context, api)(
                    **{k: v for k, v in given.items() if k not in {*CONTENT_KEYS, "truncation"}}
                )
                ratios[record["provider"]].append(context.preflight.tokens / counted)
    return ratios


def whole_conversations(paths: Iterable[Path]) -> tuple[list[float], list[bool]]:
    """Each later call's error, and whether each call below 150,000 tokens lost anything."""
    errors = []
    lost = []
    app = App()
    budgeter = app.budgeter(starter(without=["clear"]), detail_rate=0)
    for path in paths:
        for number, (messages, answer) in enumerate(recorded_calls(path)):
            context = budgeter.fit(messages, conversation=path.name)
            with context.call(provider="anthropic", model=answer["model"]) as call:
                context.anthropic_messages()
                call.record(answer)
            app.exporter.clear()
            if counted := call.usage.input_tokens:
                errors += [abs(context.preflight.tokens / counted - 1)] * bool(number)
                lost += [any(each.reason or each.form for each in context.manifest.decisions)] * (
                    counted < 150_000
                )
    return errors, lost


if __name__ == "__main__":
    for provider, ratios in first_calls(Path(sys.argv[1])).items():
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}, {sum(ratio < 1 for ratio in ratios)} below"
        print(f"{provider}, {len(ratios)} first calls: median {statistics.median(ratios):.2f}, {spread}")
    errors, lost = whole_conversations(sorted(Path(sys.argv[2]).iterdir()))
    cuts = statistics.quantiles(errors, n=100)
    print(
        f"{len(errors):,} later calls: error {cuts[49]:.2%} at the median, {cuts[94]:.2%} at p95, {cuts[98]:.2%} at p99"
    )
    print(f"{sum(lost)} of {len(lost):,} calls below 150,000 tokens lost anything")
