"""A rollout keeps a conversation in one arm even if the application does not name it."""

import json
import random
from itertools import cycle

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lanescope import Rollout, Usage
from lanescope.request.unnamed import UnnamedConversations
from tests.provider import providing
from tests.proxy.upstream import KEY, proxying
from tests.rollouts.conftest import MODEL


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def histories(name, turns, opening=None):
    """The messages of each request of one conversation."""
    messages = [user(opening or f"Help with {name}.")]
    for turn in range(turns):
        yield list(messages)
        messages += [assistant(f"Answer {turn} about {name}."), user("Go on.")]


@given(st.integers(0, 1000), st.integers(4, 20))
def test_interleaved_conversations_keep_their_names_under_a_changing_prompt_and_a_sliding_window(seed, kept):
    rng = random.Random(seed)
    unnamed = UnnamedConversations()
    waiting = {number: list(histories(number, 8)) for number in range(5)}
    names = {number: set() for number in waiting}
    while waiting:
        number = rng.choice(list(waiting))
        clock = {"role": "system", "content": f"It is {rng.random()}."}
        names[number].add(unnamed.name_of(None, [clock, *waiting[number].pop(0)[-kept:]]))
        if not waiting[number]:
            del waiting[number]
    assert [len(each) for each in names.values()] == [1] * 5
    assert len(set.union(*names.values())) == 5


def test_conversations_that_open_alike_or_with_the_same_examples_are_told_apart():
    unnamed = UnnamedConversations()
    for examples in ([], [user("2 + 2?"), assistant("4")]):
        names = []
        for number in range(10):
            requests = histories(number, 3, opening="Hello.")
            (name,) = {unnamed.name_of(None, examples + messages) for messages in requests}
            names.append(name)
        assert len(set(names)) == 10


def test_a_retry_a_side_call_and_a_moved_cache_marker_stay_in_their_conversation_but_not_another_tenant():
    unnamed = UnnamedConversations()
    first, second, third = histories("a", 3)
    marked = user([{"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}}])
    side_call = [*second, user("Give this a title.")]
    requests = [first, [*second[:-1], marked], second, side_call, third, third]
    (name,) = {unnamed.name_of("acme", messages) for messages in requests}
    assert unnamed.name_of("other", third) != name


def test_chats_that_start_from_one_prepared_history_do_not_all_share_an_arm():
    unnamed = UnnamedConversations()
    for prelude in histories("a document", 2):
        unnamed.name_of(None, prelude)
    chats = [[*prelude, assistant("Ready."), user(f"Question {number}")] for number in range(100)]
    assert len({unnamed.name_of(None, messages) for messages in chats}) > 90


def test_a_message_that_cannot_be_read_still_fails_open(run, app):
    class Broken:
        def model_dump(self, **options):
            raise KeyError("content")

    run("rollout", "start", "v2.toml", "--share", "0.5")
    context = app.budgeter(Rollout("rollout.toml"), fail_open=True).fit([Broken()])
    assert context.error is not None


def test_the_proxy_gives_each_unnamed_conversation_one_arm(run, filled):
    run("rollout", "start", "v2.toml", "--share", "0.5")
    with providing() as server, proxying(filled, server.url, "--rollout", "rollout.toml") as proxy:
        client = openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=KEY)
        for number in range(8):
            for messages in histories(number, 3):
                client.chat.completions.create(model=MODEL, messages=messages)
    units = filled.rows("SELECT count(*), count(DISTINCT arm) FROM calls GROUP BY arm_unit")
    assert units == [(3, 1)] * 8


def status_after(run, app, filled, requests, workers):
    """Give the requests to this many workers by turns, and return the rollout's status."""
    run("rollout", "start", "v2.toml", "--share", "0.5")
    budgeters = [app.budgeter(Rollout("rollout.toml")) for _ in range(workers)]
    for budgeter, messages in zip(cycle(budgeters), requests):
        context = budgeter.fit(messages)
        with context.call(provider="openai", model=MODEL) as call:
            context.openai_chat()
            call.record(Usage(input_tokens=20 * len(messages), output_tokens=5))
    filled.take(app)
    return json.loads(run("rollout", "status", "--format", "json").stdout)


TWO_CHATS = [*histories("a", 4), *histories("b", 4)]
REWRITTEN = [[*messages[:-1], user(f"Use passage {number}.")] for number, messages in enumerate(TWO_CHATS)]


@pytest.mark.parametrize(("requests", "workers"), [(TWO_CHATS, 4), (REWRITTEN, 1)])
def test_status_does_not_judge_conversations_that_were_split(run, app, filled, requests, workers):
    found = status_after(run, app, filled, requests, workers)
    assert found["message"].startswith("Harm cannot be told: 6 of 8 calls")
    assert (found["verdict"], found["guards"], found["next_step"]) == ("too_early", [], None)


def test_status_judges_whole_conversations_and_repeated_questions(run, app, filled):
    repeated = [[user("A document."), user("Sum it up.")]] * 8
    assert status_after(run, app, filled, TWO_CHATS + repeated, 1)["message"].startswith("Too early")
