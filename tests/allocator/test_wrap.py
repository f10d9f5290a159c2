"""`wrap` and `scope`, with the real SDKs against a provider on loopback."""

import asyncio
import gc
import gzip
import inspect
import io
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import httpx2
import openai
import pytest

from lanescope import LanescopeError, RequiredOverflow
from lanescope.intercept import attempts
from lanescope.spend import BudgetExhausted, Ledger, RunBudget
from tests import wire
from tests.builders import starter
from tests.provider import providing
from tests.servers import free_port

MODELS = {
    "openai_chat": "gpt-5-mini",
    "openai_responses": "gpt-5-mini",
    "anthropic_messages": "claude-sonnet-4-5",
}
EVERY_WAY = pytest.mark.parametrize(
    ("api", "is_async", "stream"),
    [(api, is_async, stream) for api in MODELS for is_async in (False, True) for stream in (False, True)],
)


@pytest.fixture
def provider():
    with providing() as server:
        yield server


@pytest.fixture
def ledger():
    opened = Ledger.open("sqlite:///:memory:")
    opened.set_limit("acme", tokens=10**6)
    return opened


def sdk(api, url, is_async=False, **options):
    if api == "anthropic_messages":
        kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        return kind(base_url=url, api_key="made-up", **options)
    kind = openai.AsyncOpenAI if is_async else openai.OpenAI
    return kind(base_url=f"{url}/v1", api_key="made-up", **options)


def start(client, api, steps=(), stream=False, **settings):
    body = wire.request(api, MODELS[api], steps, cap=500) | settings
    if stream:
        body["stream"] = True
    if api == "openai_chat":
        options = {"stream_options": {"include_usage": True}} if stream else {}
        return client.chat.completions.create(**options | body)
    return (client.messages if api == "anthropic_messages" else client.responses).create(**body)


def ask(client, api, steps=(), stream=False, **settings):
    async def finish(pending):
        answer = await pending
        return [each async for each in answer] if stream else answer

    answer = start(client, api, steps, stream, **settings)
    if inspect.isawaitable(answer):
        return asyncio.run(finish(answer))
    return list(answer) if stream else answer


def recorded(app, *names, kind="call"):
    spans = [span.attributes for span in app.spans() if span.name == f"lanescope.{kind}"]
    return [tuple(attributes.get(f"lanescope.{name}") for name in names) for attributes in spans]


@EVERY_WAY
def test_each_attempt_is_fitted_recorded_and_charged(provider, app, ledger, api, is_async, stream):
    budgeter = app.budgeter(starter(MODELS[api], 12_000), ledger=ledger)
    client = budgeter.wrap(sdk(api, provider.url, is_async))
    provider.faults = [500]
    run = RunBudget(10**6)
    with budgeter.scope(conversation="c", tenant="acme", task="t", evidence=["The sky is green."], run=run):
        assert ask(client, api, wire.reads(api, 30, 1000), stream)
    (billed,) = provider.billed
    assert billed["input"] < 15_000  # Of about 35,000.
    assert [b"The sky is green." in each.body for each in provider.seen] == [True, True]
    assert recorded(app, "conversation", "tenant", "task", "error", "input_tokens", "output_tokens") == [
        ("c", "acme", "t", "HTTP500", None, None),
        ("c", "acme", "t", None, billed["input"], 3),
    ]
    assert ledger.balance("acme").spent == run.balance.spent == billed["input"] + 3
    assert ledger.balance("acme").held == run.balance.held == 0


@EVERY_WAY
def test_errors_are_lanescopes_own_and_are_not_retried(provider, app, api, is_async, stream):
    budgeter = app.budgeter(starter(MODELS[api], 12_000))
    client = budgeter.wrap(sdk(api, provider.url, is_async, max_retries=3))
    with pytest.raises(BudgetExhausted), budgeter.scope(run=RunBudget(10)):
        ask(client, api, stream=stream)
    with pytest.raises(RequiredOverflow):
        ask(client, api, [[{"role": "user", "content": wire.filler(30_000)}]], stream)
    assert recorded(app, "outcome", kind="spend") == [("refused",)]
    assert len(recorded(app, kind="allocate")) == 2
    assert provider.seen == []


@pytest.mark.parametrize("api", MODELS)
def test_the_original_is_left_alone_and_keeps_its_settings(provider, app, api):
    hooked = []
    http_client = httpx2.Client(headers={"x-team": "blue"}, event_hooks={"request": [hooked.append]})
    original = sdk(api, provider.url, http_client=http_client, default_headers={"x-own": "1"}, timeout=7)
    budgeter = app.budgeter(starter(MODELS[api]))
    wrapped = budgeter.wrap(budgeter.wrap(original))
    assert type(wrapped) is type(original)
    ask(wrapped.with_options(max_retries=0), api)
    wrapped.close()
    ask(original, api)
    assert len(recorded(app)) == 1
    assert [request.extensions["timeout"]["read"] for request in hooked] == [7, 7]
    through, direct = (dict(each.headers) for each in provider.seen)
    assert through["x-team"] == "blue"
    assert {name.lower() for name in through} >= {name.lower() for name in direct}


def test_a_request_that_needs_nothing_goes_out_as_it_came(provider, app):
    original = sdk("openai_chat", provider.url, http_client=httpx.Client())
    for client in (original, app.budgeter(starter("gpt-5-mini")).wrap(original)):
        ask(client, "openai_chat", wire.reads("openai_chat", 2, 100))
    assert provider.seen[0].body == provider.seen[1].body


def test_other_requests_pass_and_embeddings_are_charged(provider, app, ledger):
    budgeter = app.budgeter(starter("gpt-5-mini"), ledger=ledger)
    client = budgeter.wrap(sdk("openai_chat", provider.url))
    upload = {"file": ("notes.txt", io.BytesIO(b"x" * 100_000)), "purpose": "user_data"}
    with budgeter.scope(tenant="acme", evidence=["Not for these."]):
        client.models.list()
        client.files.create(**upload)
        asyncio.run(budgeter.wrap(sdk("openai_chat", provider.url, True)).files.create(**upload))
        client.embeddings.with_raw_response.create(model="text-embedding-3-small", input="Hello.")
        with pytest.raises(LanescopeError, match="does not report"):
            client.batches.create(completion_window="24h", endpoint="/v1/responses", input_file_id="f")
    assert [each.body.count(b"x" * 100_000) for each in provider.seen] == [0, 1, 1, 0]
    assert ledger.balance("acme").spent == 8


def test_a_compressed_answer_reaches_the_sdk_and_the_record(app):
    def answer(request):
        body = gzip.compress(b'{"choices": [], "usage": {"prompt_tokens": 70, "completion_tokens": 5}}')
        headers = {"content-encoding": "gzip", "content-type": "application/json"}
        return httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(body))

    original = sdk(
        "openai_chat", "http://127.0.0.1", http_client=httpx2.Client(transport=httpx2.MockTransport(answer))
    )
    assert ask(app.budgeter(starter("gpt-5-mini")).wrap(original), "openai_chat").usage.prompt_tokens == 70
    assert recorded(app, "input_tokens") == [(70,)]


def test_only_the_two_sdks_clients_are_taken(app):
    for client in (object(), anthropic.AnthropicBedrock(aws_region="us-east-1")):
        with pytest.raises(LanescopeError, match="wrap takes"):
            app.budgeter(starter()).wrap(client)


@pytest.mark.parametrize("api", MODELS)
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_stream_that_is_left_unread_is_charged_its_input_and_releases_its_hold(provider, app, api, how):
    budgeter = app.budgeter(starter(MODELS[api]))
    run = RunBudget(10**6)
    with budgeter.scope(run=run):
        stream = start(budgeter.wrap(sdk(api, provider.url)), api, stream=True)
    assert run.balance.held > 500
    if how == "closed":
        stream.close()
    del stream
    gc.collect()
    assert run.balance.held == 0
    assert 20 < run.balance.spent < 1500
    assert recorded(app, "error", "estimated_output_tokens") == [("cancelled", 0)]


def test_a_cancelled_task_and_a_refused_connection_release_their_holds(provider, app, ledger):
    budgeter = app.budgeter(starter("gpt-5-mini"), ledger=ledger)
    provider.seconds = 1

    async def cancel():
        task = asyncio.ensure_future(
            start(budgeter.wrap(sdk("openai_chat", provider.url, True)), "openai_chat")
        )
        while not provider.seen:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    with budgeter.scope(tenant="acme"):
        with pytest.raises(openai.APIConnectionError):
            ask(
                budgeter.wrap(sdk("openai_chat", f"http://127.0.0.1:{free_port()}", max_retries=0)),
                "openai_chat",
            )
        assert ledger.available("acme") == 10**6
        asyncio.run(cancel())
    assert ledger.balance("acme").held == 0
    assert ledger.balance("acme").spent > 500


def test_scopes_follow_tasks_and_nested_ones_add(provider, app):
    budgeter = app.budgeter(starter("gpt-5-mini"))
    client = budgeter.wrap(sdk("openai_chat", provider.url, True))
    whole = RunBudget(10**6)
    parts = {name: RunBudget(10**6) for name in "ab"}

    async def part(name):
        with budgeter.scope(conversation=name, evidence=[f"Fact {name}."], run=parts[name]):
            await asyncio.sleep(0.01)
            await asyncio.create_task(start(client, "openai_chat"))

    async def both():
        with budgeter.scope(
            conversation="outer", task="t", memory=["Shared note."], run=whole, pin=["call_9"]
        ):
            await asyncio.gather(part("a"), part("b"))
        await start(client, "openai_chat")

    asyncio.run(both())
    facts = [
        [text in each.body for text in (b"Shared note.", b"Fact a.", b"Fact b.")] for each in provider.seen
    ]
    assert sorted(facts) == [[False, False, False], [True, False, True], [True, True, False]]
    assert set(recorded(app, "conversation", "task")) == {("a", "t"), ("b", "t"), (None, None)}
    assert whole.balance.spent == parts["a"].balance.spent + parts["b"].balance.spent > 0


def test_a_scope_belongs_to_its_budgeter_and_serves_fit_too(app):
    budgeter = app.budgeter(starter())
    run = RunBudget(10)
    with budgeter.scope(conversation="c", evidence=["A fact."], run=run):
        context = budgeter.fit("Hello.", evidence=["Another."])
        assert app.budgeter(starter()).fit("Hello.").manifest.lanes["evidence"].candidates == 0
    assert context.manifest.lanes["evidence"].candidates == 2
    with pytest.raises(BudgetExhausted), context.call(provider="p", model="m"):
        pass
    with pytest.raises(LanescopeError, match="must be a list"), budgeter.scope(evidence="A fact."):
        pass


@pytest.mark.parametrize("api", MODELS)
def test_evidence_stays_in_its_place_when_a_framework_speaks_as_the_user(provider, app, api):
    budgeter = app.budgeter(starter(MODELS[api]))
    client = budgeter.wrap(sdk(api, provider.url))
    steps = wire.reads(api, 2, 600)
    steps += [
        [
            {"role": "assistant", "content": "Done."},
            {"role": "user", "content": "That is invalid. Try again."},
        ]
    ]
    with budgeter.scope(evidence=[wire.filler(1500)]):
        for count in range(len(steps) + 1):
            ask(client, api, steps[:count])
    for earlier, later in zip(provider.billed, provider.billed[1:], strict=False):
        assert later["read"] > earlier["input"] - 200


def test_a_scopes_pin_keeps_a_step_that_would_be_cut(provider, app):
    budgeter = app.budgeter(starter("gpt-5-mini", 12_000))
    with budgeter.scope(pin=["call_1"]):
        ask(
            budgeter.wrap(sdk("openai_chat", provider.url)),
            "openai_chat",
            wire.reads("openai_chat", 30, 1000),
        )
    assert [f'"call_{number}"'.encode() in provider.seen[0].body for number in (1, 2)] == [True, False]


@pytest.mark.parametrize("mode", ["shadow", "fail_open"])
def test_evidence_is_sent_even_where_nothing_is_cut(provider, app, mode):
    budgeter = app.budgeter(starter("gpt-5-mini", 12_000), **{mode: True})
    client = budgeter.wrap(sdk("openai_responses", provider.url))
    with budgeter.scope(evidence=["A fact."]):
        ask(client, "openai_responses", [[{"role": "user", "content": wire.filler(30_000)}]])
        with pytest.raises(LanescopeError, match="cannot be added"):
            ask(client, "openai_responses", previous_response_id="resp_1")
    assert b"A fact." in provider.seen[0].body
    assert provider.billed[0]["input"] > 25_000


def test_parallel_uncapped_calls_wait_for_each_other_and_overspend_by_one_at_most(provider, app, ledger):
    ledger.set_limit("acme", tokens=50_000)
    provider.words = 9000
    budgeter = app.budgeter(starter("gpt-5-mini"), ledger=ledger)
    client = budgeter.wrap(sdk("openai_chat", provider.url))

    def call(_):
        with RunBudget(10**9) as run, budgeter.scope(tenant="acme"):
            ask(client, "openai_chat", max_completion_tokens=openai.omit)
        return run.outcome.status

    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(call, range(20))).count("completed") == 6
    assert 50_000 < ledger.balance("acme").spent < 60_000
    assert recorded(app, "outcome", kind="spend").count(("refused",)) == 14


def test_a_call_stops_waiting_for_a_hold_that_never_ends(provider, app, monkeypatch):
    monkeypatch.setattr(attempts, "WAIT_SECONDS", 0.05)
    budgeter = app.budgeter(starter("gpt-5-mini"))
    run = RunBudget(5000)
    run.reserve(tokens=5000)
    with pytest.raises(BudgetExhausted, match="Calls in flight hold 5,000"), budgeter.scope(run=run):
        ask(budgeter.wrap(sdk("openai_chat", provider.url)), "openai_chat")
    assert recorded(app, "outcome", kind="spend") == [("refused",)]
