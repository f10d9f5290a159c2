"""What the command that started the dashboard knows. Streamlit runs the pages as scripts, so it goes by the environment."""

import os

import msgspec
from msgspec import Struct, field

from lanescope_collector.ingest.rows import Settings

_VARIABLE = "LANESCOPE_DASHBOARD_SETUP"


class Setup(Struct, frozen=True):
    store: str
    engine: str | None = None
    intake: Settings = field(default_factory=Settings)
    collector: str | None = None  # The address for OTLP over HTTP, if one runs beside the dashboard.
    needs_token: bool = False

    def publish(self) -> None:
        os.environ[_VARIABLE] = msgspec.json.encode(self).decode()

    @classmethod
    def current(cls) -> "Setup":
        if published := os.environ.get(_VARIABLE):
            return msgspec.json.decode(published, type=cls)
        return cls(os.environ["LANESCOPE_STORE"], os.environ.get("LANESCOPE_ENGINE"))
