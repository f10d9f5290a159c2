"""Checks the replay's model of a compaction against the real compactions in a store.

    python -m benchmarks.compaction STORE

For each, it compares the input of the next call with what the model gives: the conversation's first input, plus a
restart. That is either the default, or the median of the service's other compactions.
"""

import sys

from lanescope_collector import connect
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.from_settings import DEFAULT_RESTART_TOKENS


def main() -> None:
    for service, rows in Traffic(connect(sys.argv[1])).frame("restarts").groupby("service"):
        restarts = rows["input_tokens"] - rows["first_tokens"]
        print(
            f"{service}: {len(rows)} compactions, restart {restarts.median():,.0f}, at p90 {restarts.quantile(0.9):,.0f}"
        )
        others = [restarts.drop(index).median() for index in restarts.index]
        for name, predicted in (("default", DEFAULT_RESTART_TOKENS), ("own", others)):
            errors = (rows["first_tokens"] + predicted) / rows["input_tokens"] - 1
            print(
                f"  {name}: median error {errors.median():+.1%}, "
                f"median size {errors.abs().median():.1%}, p90 size {errors.abs().quantile(0.9):.1%}"
            )


if __name__ == "__main__":
    main()
