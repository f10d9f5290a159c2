"""The settings that the command line passes to the dashboard."""

import os

import msgspec
from msgspec import Struct, field

from lanescope_collector.ingest.rows import IngestSettings

_VARIABLE = "LANESCOPE_DASHBOARD_SETUP"


class Setup(Struct, frozen=True):
    """These settings travel in an environment variable, because Streamlit runs the pages as scripts."""

    store: str
    engine: str | None = None
    intake: IngestSettings = field(default_factory=IngestSettings)
    collector: str | None = None  # The address for OTLP over HTTP, if one runs beside the dashboard.
    needs_token: bool = False
    # Where to look up titles and file names. It is empty unless only this machine can open the dashboard.
    logs: tuple[str, ...] = ()

    def publish(self) -> None:
        """Put these settings in the environment, where `current` finds them."""
        os.environ[_VARIABLE] = msgspec.json.encode(self).decode()

    @classmethod
    def current(cls) -> "Setup":
        """Return the published settings, or else those that LANESCOPE_STORE and LANESCOPE_ENGINE give."""
        if published := os.environ.get(_VARIABLE):
            return msgspec.json.decode(published, type=cls)
        return cls(store=os.environ["LANESCOPE_STORE"], engine=os.environ.get("LANESCOPE_ENGINE"))
