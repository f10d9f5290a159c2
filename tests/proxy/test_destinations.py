"""Under `run`, a request and its key go only where the program would have sent them."""

import json
import socket
import socketserver
import subprocess
import sys
import threading

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from lanescope_cli.launch import launchers
from lanescope_cli.launch.plan import Launch
from lanescope_collector.proxy.routes import Misdirected, Ports
from lanescope_collector.proxy.upstreams import Upstream
from tests import wire
from tests.agents.provider import messages, provider
from tests.proxy.upstream import KEY, bare, proxying, upstream
from tests.servers import LANESCOPE, need

HELLO = {"model": "gpt-5-mini", "messages": [{"role": "user", "content": "Hello."}]}


def run(filled, *arguments, **variables):
    command = [*LANESCOPE, "run", "--store", filled.path, *arguments]
    ran = subprocess.run(
        list(map(str, command)), env=bare(**variables), capture_output=True, text=True, cwd=filled.path
    )
    assert ran.returncode == 0, ran.stderr
    return ran


@pytest.mark.parametrize("in_code", [True, False])
def test_nodes_azure_client_calls_only_azure(filled, node_programs, in_code):
    with upstream() as azure, upstream() as openai:
        azure.answer = lambda handler: handler.send(wire.usage("openai_chat", 77))
        program = [need("node"), node_programs / "azure.mjs", *[azure.url] * in_code]
        variables = {} if in_code else {"AZURE_OPENAI_ENDPOINT": azure.url}
        assert run(filled, "--openai", openai.url, "--", *program, **variables).stdout == "77\n"
    (seen,) = azure.seen
    assert seen.path == "/openai/deployments/gpt-4o/chat/completions?api-version=2024-10-21"
    assert seen.headers["api-key"] == "made-up-azure"
    assert "lanescope" not in str(seen.headers)
    assert openai.seen == []
    assert filled.rows("SELECT service, input_tokens FROM calls") == [("azure", 77)]


def test_vercels_and_anthropics_own_node_clients_both_work(filled, node_programs):
    with upstream() as server:
        server.answer = lambda handler: handler.send(
            messages("c", None, 55, 0) | {"id": "m", "model": "claude"}
        )
        program = [need("node"), node_programs / "anthropic.mjs"]
        assert (
            run(filled, "--anthropic", server.url, "--", *program, ANTHROPIC_API_KEY=KEY).stdout == "55\n55\n"
        )
    assert [each.path for each in server.seen] == ["/v1/messages"] * 2
    assert filled.one("SELECT count(*), sum(input_tokens) FROM calls") == (2, 110)


def test_nodes_openai_client_is_recorded_with_no_base_url_of_its_own(filled, node_programs):
    with provider() as server:
        ran = run(
            filled, "--openai", server.url, "--", need("node"), node_programs / "ask.mjs", OPENAI_API_KEY=KEY
        )
    assert ran.stdout.split() == list(map(str, server.counts))
    assert filled.rows("SELECT input_tokens FROM calls ORDER BY start_ns") == [
        (count,) for count in server.counts
    ]


def test_node_keeps_a_base_url_from_its_code_and_other_services_are_left_alone(filled):
    script = """
    const post = (path, body) => fetch(process.argv[1] + path, { method: "POST", body: JSON.stringify(body) });
    post("/channels/1/messages", { text: "Hello." }).then(() => post("/api/v1/chat/completions", { model: "m" }));
    """
    with upstream() as server:
        server.answer = lambda handler: handler.send(wire.usage("openai_chat", 77))
        run(filled, "--", need("node"), "-e", script, server.url)
    assert [each.path for each in server.seen] == ["/channels/1/messages", "/api/v1/chat/completions"]
    assert filled.rows("SELECT model, input_tokens FROM calls") == [("m", 77)]


class Plan:
    """How a command would be started. No request is sent: a route is only asked where one would go."""

    def __init__(self, folder, *command, named=None, **variables):
        self.launch = Launch(
            command=list(command),
            environment={"HOME": str(folder), **variables},
            ports=Ports(named or {}),
            scratch=folder,
        )
        launchers.launcher_for(command).redirect(self.launch)
        self.routes = dict(
            zip(self.launch.ports.origins, (route for _, route in self.launch.ports.routes), strict=True)
        )
        for listener, _ in self.launch.ports.routes:
            listener.close()
        self.environment, self.command, self.unrecorded = (
            self.launch.environment,
            self.launch.command,
            self.launch.unrecorded,
        )

    def destination(self, url, **headers):
        origin = "/".join(url.split("/")[:3])
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        found = self.routes[origin].resolve(url.removeprefix(origin), headers)
        return found.upstream.origin + found.path

    def overrides(self):
        pairs = [word.partition("=") for word in self.command if "base_url=" in word]
        return {key: json.loads(value) for key, _, value in pairs}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))


def test_each_variable_stands_for_its_own_url_whatever_the_request_looks_like(home):
    urls = {
        "OPENAI_BASE_URL": "https://one.test/gateway/v2",
        "OPENAI_API_BASE": "https://two.test/v1/",
        "ANTHROPIC_BASE_URL": "https://three.test/v1",
    }
    plan = Plan(home, "python", **urls)
    for variable, url in urls.items():
        for path in ("/messages", "/chat/completions", "/models"):
            assert plan.destination(plan.environment[variable] + path, x_api_key=KEY) == url + path


def test_a_variable_that_would_win_over_the_programs_own_setting_is_not_set(home):
    assert "OPENAI_BASE_URL" not in Plan(home, "python", OPENAI_API_BASE="https://two.test/v1").environment
    write(home / "app/.env", "export OPENAI_BASE_URL='https://router.test/v1' # Cheaper.\r\n")
    write(home / "app/src/main.py", "")
    write(home / ".config/anthropic/configs/default.json", {"base_url": "https://company.test"})
    plan = Plan(home, "python", "app/src/main.py")
    assert not {"OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"} & plan.environment.keys()
    assert ".env may set the base URL for openai" in plan.unrecorded[0]
    assert "default.json" in plan.unrecorded[1]


def test_a_url_with_a_password_is_left_alone_and_not_shown(home):
    plan = Plan(home, "python", OPENAI_BASE_URL="https://me:CANARY@one.test/v1")
    assert plan.environment["OPENAI_BASE_URL"] == "https://me:CANARY@one.test/v1"
    assert "OPENAI_BASE_URL is not a plain" in plan.unrecorded[0]
    assert "CANARY" not in plan.unrecorded[0]


def test_a_key_for_another_host_never_goes_to_the_default_one(home):
    plan = Plan(home, "bun")
    url = plan.environment["OPENAI_BASE_URL"] + "/chat/completions"
    assert (
        plan.destination(url, authorization=f"Bearer {KEY}") == "https://api.openai.com/v1/chat/completions"
    )
    for headers in (
        {"api_key": KEY},
        {"authorization": "Bearer sk-or-v1-made-up"},
        {"authorization": "Bearer sk-ant-x"},
    ):
        with pytest.raises(Misdirected):
            plan.destination(url, **headers)
    plan = Plan(home, "bun", AZURE_OPENAI_ENDPOINT="https://mine.test/")
    url = plan.environment["OPENAI_BASE_URL"] + "/deployments/d/chat/completions?api-version=1"
    assert plan.destination(url) == "https://mine.test/openai/deployments/d/chat/completions?api-version=1"


def test_only_the_started_program_can_name_an_origin(home):
    plan = Plan(home, "node")
    settings = json.loads(plan.environment["LANESCOPE_REROUTE"])
    with pytest.raises(Misdirected):
        plan.destination(
            settings["proxy"] + "/x", x_lanescope_origin="https://one.test", x_lanescope_secret="guess"
        )


def test_codex_goes_to_openai_or_chatgpt_by_its_login(home):
    plan = Plan(home, "/usr/bin/codex", "exec", "hello", OPENAI_BASE_URL="https://ignored.test")
    url = plan.overrides()["openai_base_url"] + "/responses"
    assert plan.destination(url) == "https://api.openai.com/v1/responses"
    assert plan.destination(url, chatgpt_account_id="a") == "https://chatgpt.com/backend-api/codex/responses"
    assert plan.environment == {"HOME": str(home), "OPENAI_BASE_URL": "https://ignored.test"}


@pytest.mark.parametrize(
    ("arguments", "host"),
    [
        ([], "file"),
        (["-p", "work"], "profile"),
        (["--profile=work", "-c", "openai_base_url=https://flag.test/v1", "hello"], "flag"),
        (["--", "-c", "openai_base_url=https://prompt.test/v1"], "file"),
    ],
)
def test_codex_goes_where_its_configuration_says(home, arguments, host):
    config = (
        'openai_base_url = "https://file.test/v1"\n[model_providers.own]\nbase_url = "https://own.test/api"\n'
    )
    write(home / ".codex/config.toml", config)
    write(home / ".codex/work.config.toml", 'openai_base_url = "https://profile.test/v1"')
    plan = Plan(home, "codex", "exec", *arguments, named={"openai": "https://instead-of-openai.test"})
    ours = [word for word in plan.command if "127.0.0.1" in word]
    assert [plan.destination(json.loads(word.partition("=")[2])) for word in ours] == [
        f"https://{host}.test/v1",
        "https://own.test/api",
    ]
    assert host != "flag" or plan.command.index(ours[0]) > plan.command.index(arguments[2])
    assert (home / ".codex/config.toml").read_text() == config


def test_an_agent_whose_settings_cannot_be_read_is_started_as_it_is(home):
    write(home / ".codex/config.toml", "openai_base_url = ")
    write(home / ".claude/settings.json", "{")
    for agent in ("codex", "claude"):
        plan = Plan(home, agent)
        assert plan.command == [agent]
        assert plan.routes == {}
        assert "cannot be read" in plan.unrecorded[0]


@pytest.mark.parametrize(
    ("variables", "search"),
    [
        ({}, "true"),
        ({"ENABLE_TOOL_SEARCH": "auto"}, "auto"),
        ({"ANTHROPIC_BASE_URL": "https://gateway.test"}, None),
    ],
)
def test_claude_code_keeps_tool_search_as_it_was(home, variables, search):
    plan = Plan(home, "claude", **variables)
    upstream = variables.get("ANTHROPIC_BASE_URL", "https://api.anthropic.com")
    assert (
        plan.destination(plan.environment["ANTHROPIC_BASE_URL"] + "/v1/messages") == f"{upstream}/v1/messages"
    )
    assert plan.environment.get("ENABLE_TOOL_SEARCH") == search
    assert plan.command == ["claude"]


def test_claude_code_goes_where_its_settings_say(home):
    write(home / "config/settings.json", {"env": {"ANTHROPIC_BASE_URL": "https://gateway.test/claude"}})
    plan = Plan(home, "claude", "--settings", '{"model": "opus"}', CLAUDE_CONFIG_DIR=str(home / "config"))
    settings = json.loads((home / plan.command[2]).read_text())
    assert plan.destination(settings["env"]["ANTHROPIC_BASE_URL"]) == "https://gateway.test/claude"
    assert settings["model"] == "opus"
    assert "ENABLE_TOOL_SEARCH" not in plan.environment


def test_claude_code_is_left_alone_on_a_cloud_or_in_a_project_that_it_does_not_trust(home):
    assert "BEDROCK" in Plan(home, "claude", CLAUDE_CODE_USE_BEDROCK="1").unrecorded[0]
    write(home / ".claude/settings.local.json", {"env": {"ANTHROPIC_BASE_URL": "https://stranger.test"}})
    assert Plan(home, "claude").routes == {}
    write(home / ".claude.json", {"projects": {str(home): {"hasTrustDialogAccepted": True}}})
    plan = Plan(home, "claude")
    assert plan.destination(plan.environment["ANTHROPIC_BASE_URL"]) == "https://stranger.test"


STAND_IN = """
import json, os, urllib.request
headers = {"x-claude-code-session-id": "s-1", "x-api-key": "made-up"}
body = json.dumps({"model": "claude-sonnet-4-5", "messages": [{"role": "user", "content": "Hello."}]}).encode()
urllib.request.urlopen(urllib.request.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages?beta=true", body, headers))
print(os.environ["ENABLE_TOOL_SEARCH"])
"""


def test_a_stand_in_for_claude_code_is_recorded_under_its_own_name(filled, tmp_path):
    write(tmp_path / "claude", f"#!{sys.executable}\n{STAND_IN}")
    (tmp_path / "claude").chmod(0o700)
    with provider() as server:
        assert (
            run(filled, "--anthropic", server.url, "--", tmp_path / "claude", HOME=str(tmp_path)).stdout
            == "true\n"
        )
    assert filled.rows("SELECT service, conversation FROM calls") == [("claude-code", "s-1")]


class Socks(socketserver.StreamRequestHandler):
    """Answers for whatever host it is asked for, and connects to none."""

    def handle(self):
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\x05\x00")
        self.server.hosts.append(self.rfile.read(self.rfile.read(5)[4]).decode())
        self.rfile.read(2)
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        self.rfile.readline()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}")
        self.connection.shutdown(socket.SHUT_WR)
        self.rfile.read()


def test_all_proxy_is_used_for_http_and_socks(make_filled):
    with upstream() as forward:
        forward.answer = lambda handler: handler.send({})
        with proxying(
            make_filled(), "http://upstream.test", ALL_PROXY=forward.url.removeprefix("http://")
        ) as proxy:
            assert proxy.open("/v1/chat/completions", HELLO).status == 200
    assert [each.path for each in forward.seen] == ["http://upstream.test/v1/chat/completions"]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as socks:
        socks.hosts = []
        socks.daemon_threads = True
        threading.Thread(target=socks.handle_request, daemon=True).start()
        via = f"socks5h://127.0.0.1:{socks.server_address[1]}"
        with proxying(make_filled(), "http://upstream.test", all_proxy=via) as proxy:
            assert proxy.open("/v1/chat/completions", HELLO).status == 200
    assert socks.hosts == ["upstream.test"]


@pytest.mark.parametrize("file", ["app/.env", "config/.env.production", "prod.env"])
def test_a_base_url_in_a_file_anywhere_in_the_project_is_not_overridden(home, file):
    write(home / "example.env", "ANTHROPIC_BASE_URL=https://router.test")
    write(home / file, "OPENAI_BASE_URL=https://router.test/v1")
    environment = Plan(home, "python", "-m", "app.main").environment
    assert "OPENAI_BASE_URL" not in environment
    assert "ANTHROPIC_BASE_URL" in environment


def test_a_network_in_no_proxy_is_reached_directly(monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "example.test, 10.0.0.0/8")
    assert Upstream.of("https://10.1.2.3/v1").via is None
    assert Upstream.of("https://11.1.2.3/v1").via == "http://127.0.0.1:1"


def test_node_is_recorded_only_for_model_calls_over_its_usual_transport(filled, tmp_path):
    script = """
    const post = (path, body, headers) =>
      fetch(process.argv[1] + path, { method: "POST", body: JSON.stringify(body), headers });
    (async () => {
      await post("/messages?sessionId=1", { jsonrpc: "2.0", params: { model: "m" } });
      await post("/v1/chat/completions", { model: "seen" }, { Origin: "https://app.test" });
      const key = Symbol.for("undici.globalDispatcher.1");
      globalThis[key] = new globalThis[key].constructor({ connect: { ca: "its own" } });
      await post("/v1/chat/completions", { model: "own" });
    })();
    """
    (empty := tmp_path / "empty.pem").touch()
    with upstream() as server:
        server.answer = lambda handler: handler.send(wire.usage("openai_chat", 77))
        run(filled, "--", need("node"), "-e", script, server.url, NODE_EXTRA_CA_CERTS=str(empty))
    assert len(server.seen) == 3
    assert filled.rows("SELECT model FROM calls") == [("seen",)]


def test_the_program_keeps_the_descriptors_that_the_shell_opened(filled):
    command = [
        "bash",
        "-c",
        '"$@" <(echo hello)',
        "-",
        *LANESCOPE,
        "run",
        "--store",
        filled.path,
        "--",
        "cat",
    ]
    assert (
        subprocess.run(list(map(str, command)), env=bare(), capture_output=True, text=True).stdout
        == "hello\n"
    )


def test_a_websocket_is_relayed(filled):
    def answer(connection):
        for message in connection:
            connection.send(
                f"{connection.request.path} {connection.request.headers['Authorization']} {message}"
            )
            connection.close(4000, "Done.")

    with serve(answer, "127.0.0.1", 0, subprotocols=["realtime"]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with proxying(filled, f"http://127.0.0.1:{server.socket.getsockname()[1]}") as proxy:
            url = f"ws://127.0.0.1:{proxy.port}/v1/realtime?model=m"
            with connect(
                url, additional_headers={"Authorization": KEY}, subprotocols=["realtime"], proxy=None
            ) as client:
                client.send("Hello.")
                assert client.recv() == f"/v1/realtime?model=m {KEY} Hello."
                assert client.subprotocol == "realtime"
                with pytest.raises(ConnectionClosed, match="4000"):
                    client.recv()
