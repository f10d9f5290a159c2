"""Reroutes a Node program's requests to the proxy inside `fetch`, where their real destination is known."""

import json
from pathlib import Path

from lanescope.intercept.endpoints import ENDPOINTS
from lanescope_cli.launch.plan import Launch
from lanescope_collector.proxy.routes import ORIGIN_HEADER, SECRET_HEADER

FOLDER = Path(__file__).parent


def configure(launch: Launch, *, hidden: dict[str, str] | None = None) -> None:
    """Pass reroute.cjs its settings through the environment. Call this after the proxy's other ports are open.

    `hidden` holds the environment variables that the script must hide from the Node program.
    """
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
    """Make every Node process that the command starts load reroute.cjs."""
    options = [*launch.command, *launch.environment.get("NODE_OPTIONS", "").split()]
    if {"--permission", "--experimental-permission"}.intersection(options):
        return  # Node would refuse to read the script, and stop.
    script = json.dumps(str(FOLDER / "reroute.cjs"), ensure_ascii=False)
    existing = launch.environment.get("NODE_OPTIONS", "")
    launch.environment["NODE_OPTIONS"] = f"--require {script} {existing}".strip()
