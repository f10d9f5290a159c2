"""One stage of a rollout: the live policy, the candidate, and the share of conversations that the candidate gets."""

import hashlib
import secrets
from functools import cached_property
from typing import Literal, Self

from msgspec import Struct

from lanescope.selection.digests import digest
from lanescope.selection.policy import Policy

Arm = Literal["live", "candidate"]
_POSITION_BITS = 48


class Assignment(Struct, frozen=True, kw_only=True):
    """The arm that one request is in. Its spans record these fields under the same names."""

    arm: Arm
    arm_unit: str | None  # The conversation whose id chose the arm. A request that has none stands alone.
    arm_share: float
    rollout_id: str
    candidate_release: str


class Stage(Struct, frozen=True, kw_only=True, dict=True):
    """The policies in force. With no `live` policy, requests outside the candidate's share go out unchanged."""

    live: Policy | None = None
    candidate: Policy | None = None
    # None keeps the candidate in shadow outside any rollout, so that no arms are recorded.
    share: float | None = None

    @classmethod
    def of_policy(cls, policy: Policy, *, shadow: bool) -> Self:
        return cls(candidate=policy) if shadow else cls(live=policy)

    @property
    def enforces(self) -> bool:
        return self.live is not None or bool(self.share)

    @property
    def has_arms(self) -> bool:
        return self.candidate is not None and self.share is not None

    @cached_property
    def rollout_id(self) -> str:
        """Identifies the pair of policies by their content, so that an edit begins a new comparison."""
        return digest([policy and policy.source_sha256 for policy in (self.live, self.candidate)])[:16]

    def assign(self, conversation: str | None) -> Assignment | None:
        """Return a conversation's arm, or None if there is no rollout. Every process gives the same answer."""
        if self.candidate is None or self.share is None:
            return None
        is_chosen = _position(self.candidate.release, conversation) < self.share
        return Assignment(
            arm="candidate" if is_chosen else "live",
            arm_unit=conversation,
            arm_share=self.share,
            rollout_id=self.rollout_id,
            candidate_release=self.candidate.release,
        )


def _position(release: str, conversation: str | None) -> float:
    """Return a number from 0 up to 1. It does not depend on the share, so raising that only adds conversations."""
    if conversation is None:
        return float(secrets.randbits(_POSITION_BITS) / 2**_POSITION_BITS)
    hashed = hashlib.sha256(f"{release}\0{conversation}".encode(errors="replace")).digest()
    return float(int.from_bytes(hashed[: _POSITION_BITS // 8]) / 2**_POSITION_BITS)
