"""How a program is to be started, and what is known of one that needs its own way."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.proxy.routes import Ports


class Launch(Struct, kw_only=True):
    """It begins as the user's own command and environment, and a launcher changes what it must."""

    command: list[str]
    environment: dict[str, str]
    ports: Ports
    scratch: Path  # A private folder, which lasts as long as the program.
    unrecorded: list[str] = []  # For each kind of call that will go straight to its provider, the reason.

    @property
    def home(self) -> Path:
        return Path(self.environment.get("HOME") or Path.home())

    def stand_in_for(self, url: str, setting: str) -> str | None:
        """The proxy's base URL for `url`, or None if it cannot relay there."""
        if url.startswith("https:") and self.environment.get("NODE_TLS_REJECT_UNAUTHORIZED") == "0":
            self.unrecorded.append(
                f"The proxy always checks certificates, so with NODE_TLS_REJECT_UNAUTHORIZED=0 calls to {setting} "
                "are not recorded. Use NODE_EXTRA_CA_CERTS."
            )
            return None
        try:
            return self.ports.to_url(url)
        except LanescopeError:
            self.unrecorded.append(
                f"{setting} is not a plain http or https URL, so calls to it are not recorded."
            )
            return None

    def values_of(self, *flags: str) -> dict[int, str]:
        """The value of each use of an option, by the index of the word that holds it."""
        found = {}
        words = self.command[: self.command.index("--")] if "--" in self.command else self.command
        for index, word in enumerate(words[1:], start=1):
            name, equals, value = word.partition("=")
            if word in flags and index + 1 < len(words):
                found[index + 1] = words[index + 1]
            elif name in flags and equals:
                found[index] = value
            elif word[:2] in flags and len(word) > 2:
                found[index] = word[2:]
        return found


class Launcher(Struct, frozen=True, kw_only=True):
    service: str | None  # As the agent's logs are named.
    redirect: Callable[[Launch], None]
    why_unseen: str  # What to tell the user if no call came.
