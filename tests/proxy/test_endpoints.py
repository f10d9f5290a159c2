"""Every endpoint that bills text tokens is recorded, and an agent's calls are named as in its logs."""

import ast
import json
from importlib import import_module
from pathlib import Path

import anthropic
import openai
import pytest

from lanescope.intercept.endpoints import endpoint_of, is_stored_response_path
from lanescope.spend import Ledger
from lanescope_collector import analysis
from lanescope_collector.proxy.callers import Naming
from tests import wire
from tests.builders import starter
from tests.claude import Claude, asking, history
from tests.proxy.upstream import KEY, event, proxying, upstream
from tests.traces import Filled

# These answer with the state of work that another request started.
_MANAGING = ("/cancel", "/archive", "_id}")


def paths_with_usage(sdk):
    """The path of each POST in an SDK whose answer has a `usage` field."""
    root = Path(sdk.__file__).parent
    for file in (root / "resources").rglob("*.py"):
        text = file.read_text()
        module = import_module(".".join(file.relative_to(root.parent).with_suffix("").parts))
        for node in ast.walk(ast.parse(text)) if "._post(" in text else ():
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "_post":
                (answer,) = (keyword.value for keyword in node.keywords if keyword.arg == "cast_to")
                types = [
                    getattr(module, name.id, None) for name in ast.walk(answer) if isinstance(name, ast.Name)
                ]
                if any("usage" in getattr(each, "model_fields", ()) for each in types):
                    path = next(
                        each.value for each in ast.walk(node.args[0]) if isinstance(each, ast.Constant)
                    )
                    yield path.partition("?")[0]


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_no_endpoint_of_the_sdks_reports_usage_unrecorded(sdk):
    paths = set(paths_with_usage(sdk))
    assert len(paths) > 3
    assert [path for path in paths if not endpoint_of("POST", path) and not path.endswith(_MANAGING)] == []
    assert is_stored_response_path("/v1/responses/resp_1/cancel")
    assert not endpoint_of("POST", "/v1/threads/t/messages")


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    filled = Filled(tmp_path_factory.mktemp("store"))
    url = f"sqlite:///{tmp_path_factory.mktemp('ledger')}/spend.db"
    ledger = Ledger.open(url)
    with upstream() as server, proxying(filled, server.url, "--ledger", url) as proxy:
        yield server, proxy, ledger


def client_of(proxy, tenant):
    return openai.OpenAI(
        base_url=f"{proxy.url}/v1", api_key=KEY, default_headers={"x-lanescope-tenant": tenant}
    )


RESPONSES = {"input_tokens": 2000, "output_tokens": 10}
CALLS = {
    "compact": (lambda client: client.responses.compact(model="gpt-5-mini", input="Hello."), RESPONSES),
    "decisions": (
        lambda client: client.decisions.create(model="gpt-5-mini", input="Hello.", questions=[]),
        RESPONSES,
    ),
    "completions": (
        lambda client: client.completions.create(model="gpt-3.5-turbo-instruct", prompt="Hello."),
        {"prompt_tokens": 2000, "completion_tokens": 10},
    ),
    "embeddings": (
        lambda client: client.embeddings.create(
            model="text-embedding-3-small", input="Hi.", encoding_format="float"
        ),
        {"prompt_tokens": 2010, "total_tokens": 2010},
    ),
    "transcriptions": (
        lambda client: client.audio.transcriptions.create(model="gpt-4o-transcribe", file=("a.wav", b"RIFF")),
        RESPONSES,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_other_billed_endpoints_are_priced_and_charged(setup, name):
    (server, proxy, ledger) = setup
    (call, usage) = CALLS[name]
    ledger.set_limit(name, tokens=100_000)
    server.answer = lambda handler: handler.send({"usage": usage, "data": [{"embedding": [0.0]}]})
    call(client_of(proxy, name))
    assert proxy.rows(f"SELECT used FROM spend WHERE account = '{name}'") == [(2010,)]
    sql = f"SELECT input_tokens + output_tokens, cost_usd > 0 FROM calls WHERE tenant = '{name}'"
    assert proxy.rows(sql) == [(2010, True)]


def test_a_background_response_is_recorded_once_when_its_usage_comes(setup):
    server, proxy, _ = setup
    client = client_of(proxy, "background")
    response = {"id": "resp_1", "background": True, "status": "queued"}
    server.answer = lambda handler: handler.send(response)
    client.responses.create(model="gpt-5-mini", input="Hello.", background=True)
    client.responses.retrieve("resp_1")
    response |= {"status": "completed", "usage": RESPONSES}
    for _ in range(2):
        client.responses.retrieve("resp_1")
    client.batches.create(completion_window="24h", endpoint="/v1/responses", input_file_id="f")
    sql = "SELECT input_tokens FROM calls WHERE tenant = 'background' ORDER BY start_ns"
    assert proxy.rows(sql, 2) == [(2000,), (None,)]


def test_a_stream_with_no_content_type_gives_its_usage(setup):
    server, proxy, _ = setup

    def answer(handler):
        handler.begin(Transfer_Encoding="chunked")
        handler.chunk(event({"type": "response.completed", "response": {"usage": RESPONSES}}))
        handler.chunk(b"")

    server.answer = answer
    headers = {"chatgpt-account-id": "a", "originator": "codex_cli_rs", "session-id": "s", "thread-id": "t"}
    proxy.open("/v1/responses", wire.request("openai_responses", "gpt-5.6-sol", []), headers).read()
    sql = "SELECT input_tokens, conversation, parent_conversation FROM calls WHERE service = 'codex'"
    assert proxy.rows(sql) == [(2000, "t", "s")]


def test_claude_codes_attribution_is_not_blamed_for_the_cache(filled):
    claude = Claude()

    def answer(handler):
        body = json.loads(handler.body)
        handler.send(claude.answer(body | {"system": body["system"][1:]}, lasts=0))

    with upstream() as server, proxying(filled, server.url) as proxy:
        server.answer = answer
        for steps in range(12):
            body = asking(history(steps), model=claude.model, max_tokens=9)
            body["system"].insert(
                0, {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={steps};"}
            )
            proxy.open("/v1/messages", body, {"x-claude-code-session-id": "s"}).read()
    assert filled.rows("SELECT cause FROM cache_misses") == [("cold",)]
    result = analysis.replay(filled.reader, starter())
    assert result.after["input_cost_usd"] == pytest.approx(result.recorded_input_cost_usd, rel=0.01)


@pytest.mark.parametrize(
    ("headers", "names"),
    [
        ({}, ("proxy", None, None)),
        ({"x-claude-code-session-id": "s"}, ("claude-code", "s", None)),
        (
            {
                "x-claude-code-session-id": "s",
                "x-claude-code-agent-id": "b",
                "x-claude-code-parent-agent-id": "a",
            },
            ("claude-code", "s/b", "s/a"),
        ),
        ({"originator": "codex_exec", "session-id": "s", "thread-id": "s"}, ("codex", "s", None)),
        ({"session-id": "s", "thread-id": "u", "x-codex-parent-thread-id": "t"}, ("codex", "u", "t")),
        ({"originator": "pi", "session_id": "s"}, ("pi", "s", None)),
        (
            {"user-agent": "OpenAI/JS 6.26.0", "session_id": "s", "x-client-request-id": "s"},
            ("pi", "s", None),
        ),
        ({"session-id": "s"}, ("proxy", "s", None)),
        (
            {"originator": "codex_exec", "x-lanescope-service": "ci", "x-lanescope-conversation": "c"},
            ("ci", "c", None),
        ),
    ],
)
def test_an_agent_is_known_by_its_headers(headers, names):
    service, caller = Naming(default_service="proxy").of(headers)
    assert (service, caller.conversation, caller.parent_conversation) == names
    assert Naming(default_service="proxy", service="mine").of(headers)[0] == headers.get(
        "x-lanescope-service", "mine"
    )
