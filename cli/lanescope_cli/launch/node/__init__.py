"""In Node, a request is moved to the proxy as it leaves `fetch`, when its real destination is known."""

import json
from pathlib import Path

from lanescope.intercept.endpoints import ENDPOINTS
from lanescope_cli.launch.plan import Launch
from lanescope_collector.proxy.routes import ORIGIN_HEADER, SECRET_HEADER

FOLDER = Path(__file__).parent


def configure(launch: Launch, *, hidden: dict[str, str] | None = None) -> None:
    """Give reroute.cjs its settings. Call it once the other ports are open. Node is not to see `hidden` variables."""
    proxy, secret = launch.ports.to_any_origin()
    settings = {
        "proxy": proxy,
        "headers": {SECRET_HEADER: secret},
        "originHeader": ORIGIN_HEADER,
        "ownOrigins": launch.ports.origins,
        "endings": [endpoint.ending for endpoint in ENDPOINTS if endpoint.reports_usage],
        "hidden": hidden or {},
    }
    launch.environment["LANESCOPE_REROUTE"] = json.dumps(settings)


def preload(launch: Launch) -> None:
    """Have every Node process under the command load it."""
    options = [*launch.command, *launch.environment.get("NODE_OPTIONS", "").split()]
    if {"--permission", "--experimental-permission"}.intersection(options):
        return  # Node would refuse to read the script, and stop.
    option = f"--require {json.dumps(str(FOLDER / 'reroute.cjs'), ensure_ascii=False)}"
    launch.environment["NODE_OPTIONS"] = f"{option} {launch.environment.get('NODE_OPTIONS', '')}".strip()
