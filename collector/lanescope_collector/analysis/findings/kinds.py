"""All that is fixed about a kind of finding, in one record."""

import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal

from msgspec import Struct

from lanescope_collector.analysis.findings import checks
from lanescope_collector.analysis.subsets import Rows, Subset

# Failed or silently cut requests are critical. What only wastes room, or a little money, is information.
Severity = Literal["critical", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")


class Chart(Struct, frozen=True):
    title: str
    figures: tuple[str, ...]  # Names in FIGURES. `{}` stands for the finding's subject.
    by: str | None = None


class Kind(Struct, frozen=True, kw_only=True):
    name: str
    severity: Severity
    subject: str  # What its subject is, for the reference.
    when: str  # When it is raised, for the reference.
    # The requests behind it: the name of a shared subset, with `{}` for the subject, or rows of its own.
    subset: str | Rows
    chart: Chart | None = None  # Left out, its page shows only the evidence.

    def subset_of(self, subject: str) -> str:
        return (
            self.subset.replace("{}", subject) if isinstance(self.subset, str) else f"{self.name}:{subject}"
        )


@cache
def check_modules() -> list[ModuleType]:
    return [import_module(f"{checks.__name__}.{each.name}") for each in pkgutil.iter_modules(checks.__path__)]


@cache
def kinds() -> dict[str, Kind]:
    found = [kind for module in check_modules() for kind in module.KINDS]
    return {
        kind.name: kind
        for kind in sorted(found, key=lambda kind: (SEVERITIES.index(kind.severity), kind.name))
    }


def subset_named(name: str) -> Subset:
    """A shared subset, or a finding's own."""
    kind = kinds().get(name.partition(":")[0])
    return Subset.named(name, kind.subset if kind and not isinstance(kind.subset, str) else None)
