"""Files that ship with lanescope, whether it runs from a checkout or from a wheel."""

from pathlib import Path


def asset(name: str) -> Path:
    """Return the path of a shipped file or folder, given its name relative to the repository's root."""
    package = Path(__file__).parent
    in_checkout = package.parent.name == "cli"
    if in_checkout:
        return package.parent.parent / name
    return package.parent / "lanescope_assets" / name
