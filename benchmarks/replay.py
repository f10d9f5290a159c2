"""Replay and tuning on agents' logs: python -m benchmarks.replay LOGS_FOLDER"""

import resource
import subprocess
import sys
import tempfile
import time

from lanescope_collector import analysis, connect
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.observed_policy import unchanged_policy
from lanescope_collector.analysis.whatif.policy_text import from_toml
from lanescope_collector.analysis.whatif.search import choice_rows

POLICIES = {
    "no change": {},
    "clear on every call": {"clear": {"read_price": 50.0, "write_price": 50.0}},
    "pays": {"clear": {}},
    "pays, with arguments": {"clear": {"tool_inputs": True}},
    "the same, cached for 5 minutes": {"clear": {"tool_inputs": True}, "cache_lifetime": "5m"},
}


def main(store: str) -> None:
    reader = connect(store)
    for service in sorted(set(Traffic(reader).calls["service"])):
        scope = analysis.Scope(services=(service,))
        base = from_toml(unchanged_policy(Traffic(reader, scope)))
        for name, changes in POLICIES.items():
            result = analysis.replay(reader, base.override(changes), scope)
            before = result.before
            after = result.after
            print(
                f"{service}, {name}: model {before['input_cost_usd'] / result.recorded_input_cost_usd:.1%} of "
                f"${result.recorded_input_cost_usd:.2f}; saves {result.share(result.saving_usd):.1%}, "
                f"{result.share(result.saving_with_rereads_usd):.1%} with rereads; "
                f"{1 - after['selected_tokens'] / before['selected_tokens']:.0%} fewer tokens; "
                f"{after['revisits']} revisits of {after['cleared']} cleared"
            )
        started = time.perf_counter()
        rows = choice_rows(analysis.tune(reader, scope, choice="bold"))
        print(f"tune in {time.perf_counter() - started:.1f} s:", *rows, sep="\n  ")
    started = time.perf_counter()
    replayed = analysis.replay(reader, base.override({"clear": {}})).replayed
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"All {replayed:,} calls in {time.perf_counter() - started:.1f} s; at most {peak:,.0f} MB in the whole run"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "lanescope_cli", "ingest", sys.argv[1], "--store", folder], check=True
        )
        main(folder)
