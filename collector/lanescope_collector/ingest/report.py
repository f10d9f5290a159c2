"""What an import did, in numbers and in words."""

from collections import Counter

from msgspec import Struct, field

from lanescope_collector.wording import count

MAX_PROBLEMS = 100
TRACES = "Traces"


class Report(Struct):
    stored: int = 0
    duplicates: int = 0
    unfinished: int = 0
    rejected: int = 0
    without_spans: list[str] = []  # Files that are empty, or hold only logs or metrics.
    passed_over: list[str] = []  # A folder's files that are neither traces nor an agent's log.
    problems: list[str] = []  # The first MAX_PROBLEMS.
    notices: list[str] = []  # The same, of lines in logs. Agents write such lines, and nobody can mend them.
    files: Counter[str] = field(default_factory=Counter)  # By the agent's name, or TRACES.
    calls: Counter[str] = field(default_factory=Counter)

    def summary(self) -> str:
        others = {
            "already stored": self.duplicates,
            "not ended, so skipped": self.unfinished,
            "rejected": self.rejected,
        }
        notes = "".join(f"; {number:,} {what}" for what, number in others.items() if number)
        return f"Stored {count(self.stored, 'span')}{notes}."

    def by_kind(self) -> list[str]:
        lines = [
            f"{kind}: {count(self.calls[kind], 'model call')} in {count(files, 'file' if kind == TRACES else 'log')}."
            for kind, files in sorted(self.files.items())
        ]
        if self.passed_over:
            names = ", ".join(self.passed_over[:3]) + " and others" * (len(self.passed_over) > 3)
            lines.append(f"Passed over {count(len(self.passed_over), 'other file')}: {names}")
        return lines
