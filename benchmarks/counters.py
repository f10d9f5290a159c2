"""Each counter's count of a whole request, against the provider's: python -m benchmarks.counters FOLDER

FOLDER holds recorded calls as API.jsonl, each with `provider`, `request`, `tags` and `expected.input_total`.
"""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from lanescope import LanescopeError
from lanescope.counters import Estimator, HuggingFaceCounter, TiktokenCounter

UNSEEN_INPUT = {"builtin_tools", "server_state", "media"}

if __name__ == "__main__":
    counters = [Estimator(), TiktokenCounter(), HuggingFaceCounter("HuggingFaceTB/SmolLM2-135M-Instruct")]
    ratios = defaultdict(list)
    for api in ("openai_chat", "openai_responses", "anthropic_messages"):
        for record in map(json.loads, Path(sys.argv[1], f"{api}.jsonl").read_text().splitlines()):
            if (counted := record["expected"]["input_total"]) and not UNSEEN_INPUT & set(record["tags"]):
                for counter in counters:
                    try:
                        ratios[counter.release, record["provider"]].append(
                            counter.count_request(record["request"], api, 0) / counted
                        )
                    except LanescopeError as error:
                        print(f"{record['id']}: {error.code}", file=sys.stderr)
    for (release, provider), found in sorted(ratios.items()):
        spread = f"median {statistics.median(found):.2f}, {min(found):.2f} to {max(found):.2f}"
        print(
            f"{release} / {provider}: {len(found)} calls, {spread}, {sum(ratio < 1 for ratio in found)} below"
        )
