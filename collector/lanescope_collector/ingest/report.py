"""What an import did, in numbers and in words."""

from collections import Counter

from msgspec import Struct, field

from lanescope_collector.wording import count

MAX_PROBLEMS = 100
MAX_NAMED_FILES = 3
TRACES = "Traces"


class Report(Struct):
    """The counts and problems of one import. The importer keeps each list to MAX_PROBLEMS entries."""

    # These five count spans. An unfinished span has no end time yet.
    stored: int = 0
    duplicates: int = 0
    pruned: int = 0
    unfinished: int = 0
    rejected: int = 0
    without_spans: list[str] = []  # Files that are empty, or hold only logs or metrics.
    skipped_files: list[str] = []  # A folder's files that are neither traces nor an agent's log.
    problems: list[str] = []  # Why records were rejected.
    # Lines of logs that were skipped. These are not errors: the user cannot fix them.
    notices: list[str] = []
    files: Counter[str] = field(default_factory=Counter)  # By the agent's name, or TRACES.
    calls: Counter[str] = field(default_factory=Counter)  # Model calls, with the same keys.

    def summary(self) -> str:
        others = {
            "already stored": self.duplicates,
            "left out, since that time is pruned": self.pruned,
            "unfinished and skipped": self.unfinished,
            "rejected": self.rejected,
        }
        notes = "".join(f"; {number:,} {what}" for what, number in others.items() if number)
        return f"Stored {count(self.stored, 'span')}{notes}."

    def by_kind(self) -> list[str]:
        """Return a line for each kind of file that was read, and one for the files that were skipped."""
        lines = []
        for kind, files in sorted(self.files.items()):
            noun = "file" if kind == TRACES else "log"
            lines.append(f"{kind}: {count(self.calls[kind], 'model call')} in {count(files, noun)}.")
        if self.skipped_files:
            names = ", ".join(self.skipped_files[:MAX_NAMED_FILES])
            if len(self.skipped_files) > MAX_NAMED_FILES:
                names += " and others"
            lines.append(f"Skipped {count(len(self.skipped_files), 'other file')}: {names}")
        return lines
