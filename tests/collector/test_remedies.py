"""Each finding's remedy is applied to the traffic that raised it, which is then run again."""

import json
import random
from contextlib import suppress

import pytest
from msgspec.structs import replace
from prometheus_client import generate_latest

from benchmarks.doctor_accuracy import faulty
from lanescope import RequiredOverflow, Usage
from lanescope_cli.demo.simulator import simulate
from lanescope_cli.demo.workloads import Fault
from lanescope_collector import analysis
from lanescope_collector.analysis.findings.kinds import kinds
from tests.builders import Words, starter
from tests.claude import MARK, Claude, asking, history
from tests.collector.test_replay import enforce, observe
from tests.traces import chat, span

# The fix is a change of policy, or else the application's own: it stops doing what the finding names.
BY_POLICY = (
    "lane_starvation",
    "oversized_item",
    "duplicate_content",
    "stranded_capacity",
    "framing_offset",
    "reserve_exhausted",
    "reserve_oversized",
    "required_overflow",
)
BY_APPLICATION = (
    "counter_drift",
    "suspected_truncation",
    "budget_exhaustion",
    "cache_expiry",
    "prefix_break",
)


def found(filled, kind):
    return next((each for each in analysis.doctor(filled.reader) if each.kind == kind), None)


def shrank(before, after):
    return after is None or after.requests < before.requests / 2 or after.cost_usd < before.cost_usd / 2


@pytest.mark.parametrize("kind", BY_POLICY + BY_APPLICATION)
def test_on_simulated_applications(make_filled, kind):
    workload = faulty(kind, random.Random(3))
    before = make_filled()
    after = make_filled()
    before.add(simulate(workload, seed=3, start=1.79e9))
    finding = found(before, kind)
    faults = ()
    if kind in BY_POLICY:
        assert finding.fix
        (fault,) = workload.faults
        fixed = Fault("fix", policy=workload.policy(fault.policy).override(finding.fix).to_dict())
        faults = (fixed,) if fault.policy else (fixed, fault)
    after.add(simulate(replace(workload, faults=faults), seed=3, start=1.79e9))
    assert shrank(finding, found(after, kind))


def frozen(steps):
    messages = history(steps + 4)
    messages[4]["content"][-1]["cache_control"] = MARK
    return asking(messages, marker=None)


def tools(*names):
    return [{"name": name, "description": "Does a thing. " * 500} for name in names]


def ask(request, pause=10, servers=1, burst=1, lasts=1):
    def send(filled):
        claudes = [Claude() for _ in range(servers)]
        rng = random.Random(0)
        for number in range(48):
            rng.choice(claudes).send(request(number), pause * (number // burst) + number % burst / 10, lasts)
        filled.send(*(each for claude in claudes for each in claude.spans))

    return send


def usage(attributes):
    route = {"gen_ai.request.model": "claude-haiku-4-5"}
    return lambda filled: filled.send(*(span(n, route | attributes(n), at=5 * n) for n in range(1, 41)))


def case(number):
    return asking(history(0), f"Case {number // 4}. " * 3000)


def short(number, examples):
    return asking(
        history(0, task=f"Question {number}."), "Follow the rules. " * 150 + "An example. " * examples
    )


steady = ask(lambda n: asking(history(n)))
refused = {"error.type": "context_length_exceeded", "gen_ai.operation.name": "chat"}
AGENTS = {
    "cache_unused": (ask(lambda n: asking(history(n), marker=None)), steady),
    "cache_unstable": (ask(lambda n: asking(history(n)), servers=4), steady),
    "breakpoint_behind": (ask(frozen), steady),
    "cache_write_race": (ask(case, 60, burst=4, lasts=5), ask(case, 15, lasts=5)),
    "cache_lifetime": (
        ask(lambda n: asking(history(n)), 600),
        ask(lambda n: asking(history(n), marker=MARK | {"ttl": "1h"}), 600),
    ),
    "prefix_too_short": (ask(lambda n: short(n, 0)), ask(lambda n: short(n, 200))),
    "heavy_tool": (steady, ask(lambda n: asking(history(n, size=100)))),
    "unused_tools": (
        ask(lambda n: asking(history(n), tools=tools("read", "mail", "deploy"))),
        ask(lambda n: asking(history(n), tools=tools("read"))),
    ),
    "window_nearly_full": (
        usage(lambda n: chat(5000 * n - 1000)),
        usage(lambda n: chat(5000 * (n % 20) + 1)),
    ),
    "context_overflow": (
        usage(lambda n: chat(5000 * n) if n < 30 else refused),
        usage(lambda n: chat(5000 * (n % 20) + 1)),
    ),
    "telemetry_gap": (
        usage(lambda n: chat(9, gen_ai__input__messages=json.dumps(history(2))[:500])),
        usage(lambda n: chat(9, gen_ai__input__messages=json.dumps(history(2)))),
    ),
}


@pytest.mark.parametrize("kind", AGENTS)
def test_on_agents_that_do_not_use_fit(make_filled, kind):
    before = make_filled()
    after = make_filled()
    for send, filled in zip(AGENTS[kind], (before, after), strict=True):
        send(filled)
    assert (finding := found(before, kind))
    assert shrank(finding, found(after, kind))


def test_clearing_saves_what_stale_results_says(make_filled, app):
    # It ends between two clearings. Estimated sizes can move one by a call, and the last would then not be paid for.
    histories = [history(steps, size=8000) for steps in range(54)]
    after = make_filled()
    before = observe(make_filled(), histories)
    finding = found(before, "stale_results")
    enforce(after, app, starter(without=["clear"]).override(finding.fix), histories)
    saved = before.one("SELECT sum(cost_usd) FROM calls") - after.one("SELECT sum(cost_usd) FROM calls")
    assert finding.cost_usd == pytest.approx(saved, rel=0.05)
    assert found(after, "stale_results") is None


@pytest.mark.parametrize("step", [0, 1000])
def test_the_eviction_step_suits_the_room_that_the_history_really_has(make_filled, app, step):
    lane = {"max_tokens": 200_000, "eviction_step": step}
    rules = starter(window=30_000, without=["clear"], lanes={"conversation": lane})
    histories = [history(steps) for steps in range(80)]
    before = make_filled()
    after = make_filled()
    enforce(before, app, rules, histories)
    finding = found(before, "prefix_break")
    enforce(after, app, rules.override(finding.fix), histories)
    assert finding.fix
    assert shrank(finding, found(after, "prefix_break"))


def test_a_valid_history_ends_unfitted_requests(make_filled, app):
    findings = []
    for messages in (history(2)[2:], history(2)):
        context = app.budgeter(starter(), fail_open=True).fit(messages)
        with context.call(provider="anthropic", model="claude-sonnet-4-5") as call:
            call.record(Claude().answer(context.anthropic_messages()))
        (filled := make_filled()).take(app)
        findings.append(found(filled, "unfitted_requests"))
    assert findings[0].subject == "unpaired_tool_result"
    assert findings[0].requests == 1
    assert findings[1] is None


def test_every_kind_of_finding_is_tried():
    elsewhere = {"stale_results", "unfitted_requests", "tenant_blocked", "tenant_near_limit"}
    elsewhere |= {"late_compaction", "long_results", "large_fixed_start"}
    assert {*BY_POLICY, *BY_APPLICATION, *AGENTS, *elsewhere} == set(kinds())


def fitted_calls(filled, app, count, *, cap=200, output=10, miscounted=(), slope=1):
    budgeter = app.budgeter(starter(), counter=Words())
    for number in range(count):
        context = budgeter.fit("w " * (500 + 100 * number), max_output_tokens=cap)
        with context.call(provider="anthropic", model="claude-sonnet-4-5") as call:
            context.anthropic_messages()
            tokens = context.manifest.selected_tokens * (2 if number in miscounted else slope)
            usage = Usage(
                input_tokens=round(tokens), output_tokens=min(output, cap), output_truncated=output > cap
            )
            call.record(usage)
    filled.take(app)


def test_one_oversized_question_is_one_finding_wherever_it_stands(filled, app):
    budgeter = app.budgeter(starter(window=8000))
    for steps in (1, 2, 3):
        with pytest.raises(RequiredOverflow):
            budgeter.fit([*history(steps), {"role": "user", "content": "word " * 20_000}])
    filled.take(app)
    assert [(each.kind, each.requests) for each in analysis.doctor(filled.reader)] == [
        ("required_overflow", 3)
    ]


def test_answers_that_were_cut_at_an_earlier_cap_say_nothing_of_the_new_one(filled, app):
    fitted_calls(filled, app, 40, cap=200, output=260)
    fitted_calls(filled, app, 40, cap=900, output=260)
    finding = found(filled, "reserve_exhausted")
    assert "cap of 200" in finding.message
    assert "raised since" in finding.remedy
    assert not finding.fix


def test_a_few_miscounted_calls_are_said_and_a_few_calls_are_too_few(make_filled, app):
    few_wrong = make_filled()
    fitted_calls(few_wrong, app, 60, miscounted=range(20, 25))
    assert "on 5 calls" in analysis.token_error(few_wrong.reader)[0]["in_words"]
    few = make_filled()
    fitted_calls(few, app, 7, slope=1.3)
    assert analysis.token_error(few.reader)[0]["verdict"] == "too little data"


def test_an_agents_old_logs_have_ended_findings_once_each_with_labelled_dollars(real_logs):
    findings = analysis.doctor(real_logs.reader)
    assert not any(each.ongoing for each in findings)
    about_caches = [(each.kind, each.service) for each in findings if each.kind.startswith("cache")]
    assert len(about_caches) == len(set(about_caches)) > 0
    assert not any("sticky" in each.remedy for each in findings)
    assert {each.dollars_in_words.split(" ", 1)[1] for each in findings if each.cost_usd} <= {
        "lost",
        "to be saved",
        "spent",
    }


def test_mistyped_models_leave_a_label_for_the_real_one(app):
    context = app.budgeter(starter(), shadow=True).fit("Hello.")
    for number in range(30):
        with suppress(KeyError), context.call(provider="p", model=f"typo-{number}"):
            raise KeyError
    with context.call(provider="p", model="real") as call:
        call.record(Usage(input_tokens=5, output_tokens=1))
    assert b'model="real"' in generate_latest(app.registry)
