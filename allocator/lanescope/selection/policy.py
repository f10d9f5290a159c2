"""A policy: the window, what is reserved in it, and each lane's limits."""

import sys
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import force_setattr, replace

from lanescope.errors import InvalidInput
from lanescope.host import files
from lanescope.selection.digests import digest
from lanescope.vocabulary import LANES, Lane, Modality

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(gt=0, lt=2**31)]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidInput("invalid_policy", message)


class _Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Reserves(_Section, frozen=True):
    """Tokens set aside before any input is chosen.

    output: Room for the answer.
    protocol: Framing that candidates' counts leave out, such as role markers.
    safety: Headroom for counting error.
    reasoning: Room for reasoning, where the output reserve does not include it.
    """

    output: Count
    protocol: Count = 0
    safety: Count = 0
    reasoning: Count = 0


class LanePolicy(_Section, frozen=True):
    """One lane's limits.

    max_tokens: The most that the lane may hold.
    order: `recent` keeps an unbroken newest run, in place of the best-ranked items.
    eviction_step: With `recent`, cut the old end in multiples of this, so that the cached prefix changes rarely.
    overflow_expected: Judge starvation against the lane's maximum. Implied by `recent`.
    min_tokens: A floor, held as far as the lane has candidates to fill it.
    target_tokens: Past this, the lane draws on the policy's `shared_pool`.
    max_item_tokens: The largest single item or group.
    min_utility: Optional candidates with fewer utility microunits are dropped.
    modalities: The most tokens for each of `text`, `image`, `audio`, `video` and `file`.
    """

    max_tokens: Count
    order: Literal["ranked", "recent"] = "ranked"
    eviction_step: Count = 0
    overflow_expected: bool = False
    min_tokens: Count = 0
    target_tokens: Count | None = None
    max_item_tokens: Positive | None = None
    min_utility: Annotated[int, Meta(ge=0)] = 0
    modalities: dict[Modality, Count] = {}

    def __post_init__(self) -> None:
        for key in ("eviction_step", "min_tokens", "target_tokens"):
            value = getattr(self, key) or 0
            _require(
                value <= self.max_tokens, f"{key} ({value}) must not exceed max_tokens ({self.max_tokens})"
            )
        _require(not self.eviction_step or self.order == "recent", 'eviction_step needs order = "recent"')
        # Equal policies must have equal digests. So keys are sorted, and `order` is interned, because the
        # encoder leaves a default out only if it is the same object.
        force_setattr(self, "modalities", dict(sorted(self.modalities.items())))
        force_setattr(self, "order", sys.intern(self.order))


class AdaptiveOutput(_Section, frozen=True):
    """Lets `reserves.output` follow the answers seen for each task.

    min_tokens: The reserve never falls below this.
    max_tokens: The reserve never rises above this.
    quantile: The share of recent answers that the reserve must cover.
    """

    min_tokens: Positive
    max_tokens: Positive
    quantile: Annotated[float, Meta(gt=0, le=1)] = 0.99


class Clear(_Section, frozen=True, omit_defaults=False):
    """Replaces old tool results with a one-line note. The calls stay.

    when: `pays` clears once carrying them has cost as much as rewriting the cache will; `full` only in place of a drop.
    keep_steps: The newest steps are left alone, unless the window cannot hold them.
    min_tokens: Smaller results are never cleared.
    tool_inputs: Clear the arguments of calls too.
    except_tools: The names of tools that are never cleared.
    read_price: A cache read, as a multiple of the input price. 0 takes the model's, or else 0.1.
    write_price: The same for a cache write. 0 takes the model's, or else 1.25.
    """

    when: Literal["pays", "full"] = "pays"
    keep_steps: Count = 10
    min_tokens: Count = 200
    tool_inputs: bool = False
    except_tools: tuple[str, ...] = ()
    read_price: Annotated[float, Meta(ge=0, le=100)] = 0.0
    write_price: Annotated[float, Meta(ge=0, le=100)] = 0.0


class Learned(_Section, frozen=True):
    """The adjustments that a Budgeter made for one request. They appear in an exported policy. Do not write them by hand.

    correction: Tokens taken off the capacity, from the provider's earlier counts.
    stand_in_tokens: Room for the marker or summary that follows a cut.
    cut: The conversation's steps before this one had been dropped already.
    shrunk: Those before this one had been cleared or summarised already.
    history_allowance: Tokens added to the conversation lane, where the provider counts less than the counter does.
    """

    correction: Annotated[int, Meta(gt=-(2**31), lt=2**31)] = 0
    stand_in_tokens: Count = 0
    cut: Count = 0
    shrunk: Count = 0
    history_allowance: Count = 0


class Profiles(_Section, frozen=True):
    """Overrides of the base policy. Where both set a key, the tenant's wins.

    task: For each task name, the keys to override.
    tenant: For each tenant name, the keys to override.
    """

    task: dict[str, dict[str, Any]] = {}
    tenant: dict[str, dict[str, Any]] = {}


class Policy(_Section, frozen=True, dict=True):
    """How a context window is divided.

    release: A name for this version of the policy. Every chart can be split by it.
    context_window: The model's window, input and output together.
    reserves: See below.
    lanes: A table for each of the six lanes.
    max_optional_items: The most optional items. A group counts as one.
    max_input_tokens: The route's input limit, where it has one apart from the window.
    shared_pool: Tokens that lanes may use past their `target_tokens`.
    max_tools: The most tools that the route accepts. Checked in preflight.
    max_request_bytes: The largest body that the route accepts. Checked in preflight.
    deduplicate: Drop content that is offered twice, and chunks that overlap.
    protect_prefix: Admit the stable prefix before any optional variable content.
    allow_estimated_required: Accept a conservative estimate for required candidates.
    adaptive_output: See below.
    profiles: See below.
    format: The version of this file format.
    model: The model that it is written for. It sets the size of images, the cache's prices and the first prediction.
    counter: `calibrated` is the counter unless Budgeter is given one. Naming it also sets `allow_estimated_required`.
    keep_first_user: The task is never dropped, unless this is `false`.
    cache_lifetime: The cache lifetime to ask for, such as `1h`, as the route offers.
    clear: See below.
    learned: See below.
    """

    release: Annotated[str, Meta(min_length=1, max_length=200)]
    context_window: Positive
    reserves: Reserves
    lanes: dict[str, LanePolicy]
    max_optional_items: Count | None = None
    max_input_tokens: Positive | None = None
    shared_pool: Count = 0
    max_tools: Count | None = None
    max_request_bytes: Positive | None = None
    deduplicate: bool = False
    protect_prefix: bool = False
    allow_estimated_required: bool = False
    adaptive_output: AdaptiveOutput | None = None
    profiles: Profiles | None = None
    format: int = 1
    model: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    counter: Literal["calibrated"] | None = None
    keep_first_user: bool | None = None
    cache_lifetime: Literal["5m", "30m", "1h", "12h", "24h"] | None = None
    clear: Clear | None = None
    learned: Learned | None = None

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        """Read a `.toml` or `.json` file."""
        return files.load(path, cls, "invalid_policy")

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> Self:
        return files.convert(document, cls, "invalid_policy", source="policy")

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return document

    def override(self, changes: dict[str, Any]) -> Self:
        """Return a copy with `changes` merged into it, table by table."""
        return self.from_dict(_merge(self.to_dict(), changes))

    def resolve(self, *, task: str | None = None, tenant: str | None = None) -> Self:
        """Return the policy in force for one task and tenant. A name with no profile gets the base policy."""
        if self.profiles is None:
            return self
        for_task = self.profiles.task.get(task or "", {})
        for_tenant = self.profiles.tenant.get(tenant or "", {})
        return replace(self, profiles=None).override(_merge(for_task, for_tenant))

    @property
    def input_limit(self) -> int:
        """The largest compiled request that the route takes."""
        room = self.context_window - self.output_cap
        return min(room, self.max_input_tokens or room)

    @property
    def output_cap(self) -> int:
        """The most tokens that the model may produce, answer and reasoning together."""
        return self.reserves.output + self.reserves.reasoning

    @property
    def input_capacity(self) -> int:
        """The tokens that candidates may fill."""
        correction = self.learned.correction if self.learned else 0
        return self.input_limit - self.reserves.protocol - self.reserves.safety - correction

    @cached_property
    def _for_selection(self) -> Self:
        """The policy without `profiles` and `adaptive_output`, which are applied before selection."""
        if self.profiles is None and self.adaptive_output is None:
            return self
        return replace(self, profiles=None, adaptive_output=None)

    @cached_property
    def sha256(self) -> str:
        """The digest that identifies this policy in a manifest."""
        policy = self._for_selection
        if policy.keep_first_user is False:
            # Stored manifests were hashed with `false` left out. Candidates show whether the task was pinned.
            policy = replace(policy, keep_first_user=None)
        return digest(policy)

    @cached_property
    def source_sha256(self) -> str:
        """The digest of the whole policy as it was loaded. It tells apart two policies with one release name."""
        return digest(self)

    def __post_init__(self) -> None:
        _require(self.format == 1, f"format {self.format} needs a newer lanescope")
        unknown = [name for name in self.lanes if name not in LANES]
        _require(not unknown, f"unknown lanes {unknown}; the lanes are {', '.join(LANES)}")
        missing: list[Lane] = [name for name in LANES if name not in self.lanes]
        _require(not missing, f"lanes {missing} are missing; give an unused lane max_tokens = 0")
        force_setattr(self, "lanes", {name: self.lanes[name] for name in LANES})
        capacity = self.input_capacity
        _require(
            capacity > 0, f"the reserves leave {capacity} tokens for input; lower them or raise the window"
        )
        floors = sum(lane.min_tokens for lane in self.lanes.values())
        _require(
            floors <= capacity, f"min_tokens add up to {floors}, more than the input capacity of {capacity}"
        )
        if bounds := self.adaptive_output:
            in_bounds = bounds.min_tokens <= self.reserves.output <= bounds.max_tokens
            _require(
                in_bounds, "reserves.output must lie between adaptive_output's min_tokens and max_tokens"
            )
            smallest_capacity = capacity + self.reserves.output - bounds.max_tokens
            _require(
                smallest_capacity > floors, "adaptive_output.max_tokens leaves no room for input; lower it"
            )
        if self.profiles:
            self._check_profiles(self.profiles)

    def _check_profiles(self, profiles: Profiles) -> None:
        """Raise unless each profile, applied by itself, gives a valid policy."""
        for kind, profiles_by_name in (("task", profiles.task), ("tenant", profiles.tenant)):
            for name, changes in profiles_by_name.items():
                _require("profiles" not in changes, f"profiles.{kind}.{name} cannot hold profiles")
                try:
                    self.resolve(**{kind: name})
                except InvalidInput as error:
                    message = str(error).removeprefix("policy: ")
                    problem, _, _ = message.partition(". Valid keys")
                    raise InvalidInput("invalid_policy", f"profiles.{kind}.{name}: {problem}") from None


def effective(policy: Policy, *, output: int | None, fitted: bool) -> Policy:
    """Return a resolved policy as one request applies it. This is the policy that gets hashed.

    `output` is an output reserve adapted to earlier answers. `fitted` says that the candidates came from `fit`. Its
    messages are only valid with no gap before the newest, and keep their task unless the policy says otherwise.
    """
    changes: dict[str, Any] = {}
    bounds = policy.adaptive_output
    if output is not None and bounds:
        bounded_output = min(max(output, bounds.min_tokens), bounds.max_tokens)
        changes["reserves"] = {"output": bounded_output}
    if fitted:
        changes["lanes"] = {"conversation": {"order": "recent"}}
        changes["keep_first_user"] = policy.keep_first_user is not False
    return policy.override(changes)._for_selection


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` applied. A table that is in both is merged, and anything else is replaced."""
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged
