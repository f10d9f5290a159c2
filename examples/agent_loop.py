"""An agent loop that runs until its budget ends, and returns what it has.

python examples/agent_loop.py --base-url http://127.0.0.1:8080/v1
"""

import argparse
from pathlib import Path

from openai import OpenAI

from lanescope import Budgeter, Policy, export_to_collector
from lanescope.spend import RunBudget

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--base-url", required=True)
parser.add_argument("--api-key", default="none")
parser.add_argument("--model", default="smollm2-135m-instruct")
parser.add_argument("--tokens", type=int, default=1500, help="the run's budget")
parser.add_argument("--collector", help="for example http://127.0.0.1:4318")
options = parser.parse_args()

if options.collector:
    export_to_collector(options.collector, service="agent-loop")
policy = Policy.load(Path(__file__).parent / "support/v2.toml")
budgeter = Budgeter(
    policy.override({"release": "agent-v1", "allow_estimated_required": True, "reserves": {"output": 24}})
)
client = OpenAI(base_url=options.base_url, api_key=options.api_key)
messages = [{"role": "user", "content": "Plan a bicycle tour. Give only the first step."}]

with RunBudget(options.tokens) as run:
    run.result = []
    while True:
        context = budgeter.fit(messages, conversation=run.id)
        with context.call(provider="llama.cpp", model=options.model, run=run) as call:
            response = call.record(
                client.chat.completions.create(model=options.model, **context.openai_chat())
            )
        run.result.append(response.choices[0].message.content or "")
        messages += [
            {"role": "assistant", "content": run.result[-1]},
            {"role": "user", "content": "And then?"},
        ]
        print(f"step {len(run.result)}: {run.balance.available} tokens left")

print(f"{run.outcome.status} after {len(run.outcome.result)} steps: {run.outcome.message}")
