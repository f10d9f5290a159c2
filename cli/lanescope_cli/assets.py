"""Files that ship with lanescope, whether it runs from a checkout or from a wheel."""

from pathlib import Path


def asset(name: str) -> Path:
    package = Path(__file__).parent
    in_checkout = package.parent.name == "cli"
    return (package.parent.parent if in_checkout else package.parent / "lanescope_assets") / name
