"""The rollout file, and the stage that it and its policies describe."""

from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta, Struct

from lanescope.errors import InvalidInput
from lanescope.host import files
from lanescope.rollouts.stage import Stage
from lanescope.selection.policy import Policy

PolicyPath = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]


class RolloutFile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Which policies are in force. Paths are relative to this file.

    live: The policy that is enforced. Left out, requests go unchanged.
    candidate: The policy on trial.
    share: The share of conversations that get the candidate. The rest get `live`, with the candidate in shadow.
    format: The version of this file format.
    """

    live: PolicyPath | None = None
    candidate: PolicyPath | None = None
    share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    format: int = 1

    def __post_init__(self) -> None:
        if self.format != 1:
            raise InvalidInput("invalid_rollout", f"format {self.format} needs a newer lanescope")

    @classmethod
    def load(cls, path: Path) -> Self:
        return files.load(path, cls, "invalid_rollout")

    def stage(self, folder: Path) -> Stage:
        """Read the policies. `folder` is where this file is."""
        return Stage(
            live=Policy.load(folder / self.live) if self.live else None,
            candidate=Policy.load(folder / self.candidate) if self.candidate else None,
            share=self.share if self.candidate else None,
        )
