"""A rollout's file, its commands, and the arms that conversations get."""

import json
import os
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lanescope import LanescopeError, Rollout, Usage
from lanescope.rollouts.file import RolloutFile
from lanescope.rollouts.stage import Stage
from lanescope_cli.rollout_file import edit
from tests.builders import policy
from tests.provider import providing
from tests.proxy.upstream import KEY, proxying
from tests.rollouts.conftest import MODEL
from tests.servers import eventually
from tests.wire import filler

HISTORY = [
    {"role": ("user", "assistant")[number % 2], "content": filler(400, number)} for number in range(11)
]


def is_cut(budgeter, conversation):
    context = budgeter.fit(HISTORY, conversation=conversation)
    with context.call(provider="openai", model=MODEL) as call:
        sent = context.openai_chat()["messages"]
        call.record(Usage(input_tokens=len(json.dumps(sent)) // 4, output_tokens=5, cache_read_tokens=0))
    return sent != HISTORY


def stage(share):
    return Stage(candidate=policy(release="v2"), share=share)


@given(st.text(), st.floats(0, 1), st.floats(0, 1))
def test_raising_the_share_only_adds_conversations(conversation, first, second):
    lower, higher = (stage(share).assign(conversation).arm for share in sorted([first, second]))
    assert (lower, higher) != ("candidate", "live")


@pytest.mark.parametrize("named", [True, False])
def test_the_candidate_gets_its_share(named):
    tenth = stage(0.1)
    arms = [tenth.assign(f"c{number}" if named else None).arm for number in range(20_000)]
    assert arms.count("candidate") == pytest.approx(2000, rel=0.15)


def test_another_process_gives_the_same_arms(run):
    run("rollout", "start", "v2.toml", "--share", "50%")
    code = "from lanescope import Rollout; s = Rollout('rollout.toml').stage; print([s.assign(str(n)).arm for n in range(50)])"
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    own = Rollout("rollout.toml").stage
    assert other.stdout.strip() == str([own.assign(str(number)).arm for number in range(50)])


def test_a_budgeter_follows_a_rollout_from_shadow_to_promotion(run, app, filled):
    run("rollout", "start", "v2.toml", "--live", "v1.toml")
    rollout = Rollout("rollout.toml")
    budgeter = app.budgeter(rollout)
    assert not any(is_cut(budgeter, f"shadow-{number}") for number in range(4))

    run("rollout", "set", "--share", "0.5")
    eventually(lambda: rollout.stage.share == 0.5)
    cut = [is_cut(budgeter, f"half-{number}") for number in range(20)]
    assert 0 < sum(cut) < 20

    run("rollout", "promote")
    eventually(lambda: rollout.stage.candidate is None)
    assert is_cut(budgeter, "last")
    assert budgeter.policy.release == "v2"

    filled.take(app)
    arms = "SELECT arm, policy_release, count(*) FROM calls GROUP BY 1, 2 ORDER BY 1"
    assert filled.rows(arms) == [
        ("candidate", "v2", sum(cut)),
        ("live", "v1", 24 - sum(cut)),
        (None, "v2", 1),
    ]
    assert filled.one("SELECT count(*) FROM allocations WHERE shadow AND beside_live") == 24 - sum(cut)
    assert filled.one("SELECT count(DISTINCT allocation_id) FROM shadow_drops") == 24 - sum(cut)
    assert "Input cost" in run("replay", "v1.toml", "--service", "app").stdout


def test_with_no_policy_left_requests_go_unchanged(run, app):
    run("rollout", "start", "v2.toml", "--share", "1")
    rollout = Rollout("rollout.toml")
    budgeter = app.budgeter(rollout)
    assert is_cut(budgeter, "a")
    assert "unchanged" in run("rollout", "stop").stdout
    eventually(lambda: rollout.stage.candidate is None)
    assert not is_cut(budgeter, "a")
    assert not is_cut(app.budgeter(Rollout("rollout.toml")), "a")


def test_a_candidate_that_fails_in_shadow_fails_no_call(run, app, folder):
    (folder / "tiny.json").write_text(json.dumps(policy(20, release="tiny").to_dict()))
    for live in ([], ["--live", "v1.toml"]):
        run("rollout", "start", "tiny.json", *live)
        assert not is_cut(app.budgeter(Rollout("rollout.toml")), "a")


@pytest.mark.parametrize(
    ("name", "text"),
    [("rollout.toml", "share = "), ("rollout.toml", 'candidate = "v2.toml"\nshare = 10'), ("v2.toml", "")],
)
def test_a_broken_edit_leaves_the_last_good_state(run, app, folder, caplog, name, text):
    run("rollout", "start", "v2.toml", "--share", "1")
    rollout = Rollout("rollout.toml")
    budgeter = app.budgeter(rollout)
    (folder / name).write_text(text)
    eventually(lambda: app.registry.get_sample_value("lanescope_reload_errors_total") == 1)
    assert name in caplog.text
    assert is_cut(budgeter, "a")
    with pytest.raises(LanescopeError, match=name):
        Rollout("rollout.toml")
    rollout.close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_goes_on_following(run, folder):
    run("rollout", "start", "v2.toml")
    rollout = Rollout("rollout.toml")
    child = os.fork()
    if child == 0:
        try:
            eventually(lambda: rollout.stage.share == 1)
        finally:
            os._exit(0 if rollout.stage.share == 1 else 1)
    run("rollout", "set", "--share", "1")
    assert os.waitpid(child, 0)[1] == 0


def test_a_reader_never_sees_half_of_an_edit(run, folder):
    run("rollout", "start", "v2.toml", "--live", "v1.toml")
    path = folder / "rollout.toml"

    def write():
        for number in range(40):
            edit(
                path,
                lambda old, share=number / 40: RolloutFile(live=old.live, candidate="v2.toml", share=share),
            )

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write), pool.submit(write)]
        while not all(writer.done() for writer in writers):
            assert RolloutFile.load(path).live == "v1.toml"
    assert [writer.result() for writer in writers] == [None, None]


def test_paths_are_relative_to_the_file_and_its_comments_stay(run, folder):
    (folder / "deploy").mkdir()
    path = folder / "deploy/r.toml"
    path.write_bytes(b'\xef\xbb\xbf# Ask the platform team first.\r\nlive = "../v1.toml"\r\n')
    run("rollout", "start", "v2.toml", "--file", "deploy/r.toml", "--share", "0.25")
    assert path.read_text().startswith("# Ask the platform team first.")
    assert tomllib.loads(path.read_text()) == {"live": "../v1.toml", "candidate": "../v2.toml", "share": 0.25}


def test_a_mistaken_command_changes_nothing(run, folder):
    assert "cannot read" in run("rollout", "start", "missing.toml", status=1).stderr
    assert "a name of its own" in run("rollout", "start", "v1.toml", "--live", "v1.toml", status=1).stderr
    assert not (folder / "rollout.toml").exists()
    run("rollout", "start", "v2.toml", "--share", "0.1")
    before = (folder / "rollout.toml").read_text()
    assert "still on trial" in run("rollout", "start", "v1.toml", status=1).stderr
    for share in ("10", "-1", "nan", "half"):
        run("rollout", "set", "--share", share, status=2)
    assert (folder / "rollout.toml").read_text() == before


def test_a_wrapped_clients_subagents_keep_their_parents_arm(run, app, filled):
    run("rollout", "start", "v2.toml", "--share", "0.5")
    budgeter = app.budgeter(Rollout("rollout.toml"))
    with providing() as provider:
        client = budgeter.wrap(openai.OpenAI(base_url=f"{provider.url}/v1", api_key=KEY))
        for number in range(10):
            with budgeter.scope(conversation=f"c{number}"):
                client.chat.completions.create(model=MODEL, messages=HISTORY)
                with budgeter.scope(conversation=f"helper-{number}"):
                    client.chat.completions.create(model=MODEL, messages=HISTORY)
    filled.take(app)
    arms = [arm for (arm,) in filled.rows("SELECT arm FROM calls ORDER BY start_ns")]
    assert arms[::2] == arms[1::2]
    assert [body["messages"] != HISTORY for body in provider.bodies] == [arm == "candidate" for arm in arms]
    assert set(arms) == {"live", "candidate"}


def test_the_proxy_follows_a_rollout_and_a_subagent_follows_its_parent(run, folder, filled):
    run("rollout", "start", "v2.toml", "--share", "0.5")
    body = {"model": MODEL, "messages": HISTORY}
    with (
        providing() as provider,
        proxying(filled, provider.url, "--rollout", folder / "rollout.toml") as proxy,
    ):

        def was_cut(**headers):
            named = {f"x-claude-code-{name.replace('_', '-')}-id": value for name, value in headers.items()}
            proxy.open("/v1/chat/completions", body, named).read()
            return provider.bodies[-1] != body

        parents = [was_cut(session=f"s{number}") for number in range(10)]
        assert [was_cut(session=f"s{number}", agent="b", parent_agent="a") for number in range(10)] == parents
        run("rollout", "stop")
        eventually(lambda: not was_cut(session=f"s{parents.index(True)}"))
        (folder / "rollout.toml").write_text("share = ")
        eventually(
            lambda: b"lanescope_reload_errors_total 1.0" in proxy.open("/metrics", method="GET").read()
        )
    assert False in parents


def test_the_proxy_follows_a_plain_policy_file(folder, filled):
    body = {"model": MODEL, "messages": HISTORY}
    flags = ("--policy", folder / "v1.toml", "--enforce")
    with providing() as provider, proxying(filled, provider.url, *flags) as proxy:

        def was_cut():
            proxy.open("/v1/chat/completions", body).read()
            return provider.bodies[-1]["messages"] != HISTORY

        assert not was_cut()
        (folder / "v2.toml").replace(folder / "v1.toml")
        eventually(was_cut)
    assert filled.rows("SELECT DISTINCT policy_release, arm FROM calls ORDER BY 1") == [
        ("v1", None),
        ("v2", None),
    ]
