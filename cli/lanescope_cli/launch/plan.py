"""The records that describe how to start a program behind the proxy."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.proxy.routes import Ports


class Launch(Struct, kw_only=True):
    """A program that is about to start. It begins as the user's command and environment, which a launcher then edits."""

    command: list[str]
    environment: dict[str, str]
    ports: Ports
    scratch: Path  # A private folder, which lasts as long as the program.
    unrecorded: list[str] = []  # For each kind of call that will go straight to its provider, the reason.

    @property
    def home(self) -> Path:
        return Path(self.environment.get("HOME") or Path.home())

    def stand_in_for(self, url: str, setting: str) -> str | None:
        """Return a proxy URL that forwards to `url`. If there can be none, note why in `unrecorded` and return None.

        `setting` names where the URL came from, for that note.
        """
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
        """Return each value given for an option, keyed by the index of the command's word that holds it.

        The forms `--flag value`, `--flag=value` and `-fvalue` are recognised.
        """
        found = {}
        words = self.command
        if "--" in words:
            words = words[: words.index("--")]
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
    """Describes how to send one kind of program's calls through the proxy."""

    service: str | None  # The service name that the agent's logs also get. None means the program's name.
    redirect: Callable[[Launch], None]
    why_unseen: str  # What to tell the user if no call came.
