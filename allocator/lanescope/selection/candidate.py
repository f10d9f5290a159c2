"""A candidate: the identity and size of something that could enter the window. Never its content."""

import re
import sys
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import force_setattr

from lanescope.errors import InvalidInput
from lanescope.host import files
from lanescope.vocabulary import LANES, METHODS, MODALITIES, TRUSTS, Lane, Method, Modality, Placement, Trust

MAX_CANDIDATES = 10_000
MAX_NAME_LENGTH = 512
MAX_FALLBACKS = 16
FormKind = Literal["cleared", "summary", "excerpt"]
StepKind = Literal["user", "assistant", "tool_call", "tool_result"]
_is_digest = re.compile("[0-9a-f]{64}").fullmatch
_is_name = re.compile(rf"[^\x00-\x1f\ud800-\udfff]{{1,{MAX_NAME_LENGTH}}}").fullmatch


class _Checked(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A record that checks its fields when it is built, so that a mistake is reported at the line that made it."""

    def _field_error(self, field: str, expected: str) -> InvalidInput:
        found = repr(getattr(self, field))[:80]
        return InvalidInput("invalid_candidate", f"{field} must be {expected}, not {found}")

    def _check_digest(self, field: str, value: object) -> None:
        """Raise unless the value is a SHA-256 digest, and store it in lower case."""
        if isinstance(value, str) and _is_digest(value):
            return
        if not isinstance(value, str) or not _is_digest(value.lower()):
            raise self._field_error(field, "a SHA-256 digest of 64 hex digits")
        force_setattr(self, field, value.lower())

    def _check_name(self, field: str, value: object) -> None:
        if not isinstance(value, str) or not _is_name(value):
            raise self._field_error(field, f"1 to {MAX_NAME_LENGTH} characters with no control character")

    def _check_integer(self, field: str, value: object, bits: int) -> None:
        # The shift leaves 0 only if the value is neither negative nor too large.
        if type(value) is not int or value >> bits != 0:
            raise self._field_error(field, f"a whole number from 0 to 2**{bits} - 1")

    def _check_choice(self, field: str, choices: tuple[Any, ...]) -> None:
        if getattr(self, field) not in choices:
            raise self._field_error(field, f"one of {', '.join(choices)}")


class TokenCount(_Checked, frozen=True):
    """A receipt for one count.

    tokens: The count.
    method: `provider_count`, `local_tokenizer` or `conservative_estimate`.
    counter_release: Names the counter and its version.
    counted_content_sha256: The digest of what was counted.
    """

    tokens: int
    method: Method
    counter_release: str
    counted_content_sha256: str

    def __post_init__(self) -> None:
        self._check_integer("tokens", self.tokens, bits=31)
        self._check_choice("method", METHODS)
        self._check_name("counter_release", self.counter_release)
        self._check_digest("counted_content_sha256", self.counted_content_sha256)


class Form(_Checked, frozen=True):
    """A smaller form of a candidate, such as a summary.

    content_sha256: The digest of this form.
    provenance_sha256: The digest of how it was derived.
    token_count: Its own receipt.
    """

    content_sha256: str
    provenance_sha256: str
    token_count: TokenCount

    def __post_init__(self) -> None:
        _check_form(self)


class Step(_Checked, frozen=True):
    """A message's place in a history. A step is a user's message, or an answer with the results of its calls.

    number: Counts from 0. The messages of one step also share a `group`.
    kind: `user`, `assistant`, `tool_call` or `tool_result`.
    tools: The tools that it calls or answers.
    call_ids: The ids of those calls.
    speaks: The user says something beside the results.
    pinned: Its step is always sent whole.
    when_old: Set if its last fallback is the form to send once it is old. Names that form: `cleared`, `summary` or `excerpt`.
    """

    number: int
    kind: StepKind
    tools: tuple[str, ...] = ()
    call_ids: tuple[str, ...] = ()
    speaks: bool = False
    pinned: bool = False
    when_old: FormKind | None = None

    def __post_init__(self) -> None:
        self._check_integer("number", self.number, bits=31)
        self._check_choice("kind", get_args(StepKind))
        if self.when_old is not None:
            self._check_choice("when_old", get_args(FormKind))


class SourceRange(_Checked, frozen=True):
    """Where a chunk lies in its source, in any one unit.

    source: Names the document.
    start: The first offset.
    end: One past the last offset.
    """

    source: str
    start: int
    end: int

    def __post_init__(self) -> None:
        self._check_name("source", self.source)
        self._check_integer("start", self.start, bits=63)
        self._check_integer("end", self.end, bits=63)
        if self.end <= self.start:
            raise self._field_error("end", "greater than start")


class Candidate(_Checked, frozen=True):
    """Something that could enter the window.

    id: Unique in its request. Name the slot, not the content.
    lane: One of the six lanes.
    trust: `instruction`, `user` or `untrusted`.
    placement: `stable_prefix` or `variable_body`.
    required: If it does not fit, the allocation fails.
    priority: Higher tiers are considered first.
    utility_microunits: Its benefit, in millionths. Ranks a tier by utility per token.
    original_position: Its place in the prompt. Unique in its request.
    content_sha256: The digest of its content.
    provenance_sha256: The digest of where it came from.
    token_count: Its receipt.
    group: Candidates with one group name go in together or not at all.
    fallbacks: Smaller forms, tried in order before a drop.
    source_range: With `deduplicate`, finds overlapping chunks.
    rejected: The application ruled it out. It is recorded and never sent.
    modality: What a lane's `modalities` limit counts it as.
    step: Set by `fit` on the messages of the conversation, which are then cut as a history.
    """

    id: str
    lane: Lane
    trust: Trust
    placement: Placement
    required: bool
    priority: int
    utility_microunits: int
    original_position: int
    content_sha256: str
    provenance_sha256: str
    token_count: TokenCount
    group: str | None = None
    fallbacks: tuple[Form, ...] = ()
    source_range: SourceRange | None = None
    rejected: bool = False
    modality: Modality = "text"
    step: Step | None = None

    def __post_init__(self) -> None:
        self._check_name("id", self.id)
        self._check_choice("lane", LANES)
        self._check_choice("trust", TRUSTS)
        self._check_choice("placement", ("stable_prefix", "variable_body"))
        self._check_choice("modality", MODALITIES)
        self._check_integer("priority", self.priority, bits=31)
        self._check_integer("utility_microunits", self.utility_microunits, bits=48)
        self._check_integer("original_position", self.original_position, bits=31)
        _check_form(self)
        if type(self.required) is not bool:
            raise self._field_error("required", "true or false")
        if type(self.rejected) is not bool:
            raise self._field_error("rejected", "true or false")
        # The encoder leaves a default out only if it is the same object, and the digest depends on that.
        force_setattr(self, "modality", sys.intern(str(self.modality)))
        if self.group is not None:
            self._check_name("group", self.group)
        if self.source_range is not None and not isinstance(self.source_range, SourceRange):
            raise self._field_error("source_range", "a SourceRange")
        if self.step is not None and not (isinstance(self.step, Step) and self.lane == "conversation"):
            raise self._field_error("step", "a Step, in the conversation lane")
        if self.fallbacks != ():
            force_setattr(self, "fallbacks", tuple(self.fallbacks) or ())
            if len(self.fallbacks) > MAX_FALLBACKS or not all(
                isinstance(form, Form) for form in self.fallbacks
            ):
                raise self._field_error("fallbacks", f"at most {MAX_FALLBACKS} Forms")

    def form(self, index: int) -> "Candidate | Form":
        """Return the candidate itself for 0, its first fallback for 1, and so on up to its last fallback."""
        if index == 0 or not self.fallbacks:
            return self
        return self.fallbacks[min(index, len(self.fallbacks)) - 1]


def _check_form(form: Candidate | Form) -> None:
    if not isinstance(form.token_count, TokenCount):
        raise form._field_error("token_count", "a TokenCount")
    # The count has already checked its own digest, so an equal one needs no second check.
    if form.content_sha256 != form.token_count.counted_content_sha256:
        form._check_digest("content_sha256", form.content_sha256)
    form._check_digest("provenance_sha256", form.provenance_sha256)


def check_count(count: int) -> None:
    """Raise if there are too many candidates for one allocation."""
    if count > MAX_CANDIDATES:
        message = f"{count:,} candidates were offered; the limit is {MAX_CANDIDATES:,}. Offer fewer."
        raise InvalidInput("invalid_candidate", message)


def load_candidates(path: files.StrPath) -> list[Candidate]:
    """Read a JSON array of candidates."""
    return files.load(path, list[Candidate], "invalid_candidate")
