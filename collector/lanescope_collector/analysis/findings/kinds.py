"""The kinds of finding: the record that describes one, and the registry of all that the checks declare."""

import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal

from msgspec import Struct

from lanescope_collector.analysis.findings import checks
from lanescope_collector.analysis.subsets import Subset, SubsetDefinition

# Requests that fail or are silently truncated are critical. A waste of room, or of a little money, is info.
Severity = Literal["critical", "warning", "info"]
# A finding's dollars were lost to a fault, would be saved by its remedy, or were only spent on the affected calls.
Dollars = Literal["lost", "saved", "spent"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")


class Chart(Struct, frozen=True):
    """The chart on a finding's page in the dashboard."""

    title: str
    # Names in FIGURES. `{}` stands for the finding's subject.
    figures: tuple[str, ...]
    # The column by which to draw separate lines.
    by: str | None = None


class Kind(Struct, frozen=True, kw_only=True):
    """What all findings of one kind have in common."""

    name: str
    severity: Severity
    # For the reference: what a finding's subject is, and when the finding is raised.
    subject: str
    when: str
    # The affected requests: the name of a shared subset, with `{}` for the subject, or the kind's own definition.
    subset: str | SubsetDefinition
    # Without a chart, the finding's page shows only the evidence.
    chart: Chart | None = None
    dollars: Dollars = "spent"

    def subset_of(self, subject: str) -> str:
        """Return the name of the subset that lists the requests affected by a finding about `subject`."""
        if isinstance(self.subset, str):
            return self.subset.replace("{}", subject)
        return f"{self.name}:{subject}"


@cache
def check_modules() -> list[ModuleType]:
    """Import and return every module in `checks/`."""
    names = [module.name for module in pkgutil.iter_modules(checks.__path__)]
    return [import_module(f"{checks.__name__}.{name}") for name in names]


@cache
def kinds() -> dict[str, Kind]:
    """Return every kind by its name, the most severe first."""
    declared = [kind for module in check_modules() for kind in module.KINDS]
    declared.sort(key=lambda kind: (SEVERITIES.index(kind.severity), kind.name))
    return {kind.name: kind for kind in declared}


def subset_named(name: str) -> Subset:
    """Return the subset with this name, whether it is a shared one or is defined by a kind of finding."""
    kind = kinds().get(name.partition(":")[0])
    if kind and not isinstance(kind.subset, str):
        return Subset.named(name, kind.subset)
    return Subset.named(name)
