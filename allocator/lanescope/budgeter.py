"""The entry point for applications: a policy, a counter, and somewhere to report."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lanescope.content.selected import FitArguments, Summarise
from lanescope.counters import Counter
from lanescope.errors import InvalidInput, LanescopeError
from lanescope.prompts.digests import Digester
from lanescope.providers.render import ADAPTER_RELEASE
from lanescope.request.context import Context
from lanescope.request.fitting import MAX_DETAIL_BYTES, Fitter
from lanescope.request.prepared import PreparedRequest, Sinks
from lanescope.selection.allocation import by_position
from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope.telemetry.allocations import Origin
from lanescope.telemetry.emitter import Emitter
from lanescope.telemetry.records import printable

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

    from lanescope.spend import Ledger

_MAX_LABEL_CHARACTERS = 512


class Budgeter:
    """Fits requests to a policy, and records each decision. Share one: it is safe across threads and tasks.

    With no `counter`, it estimates and learns from the provider's counts.
    Spans go to `tracer_provider` and metrics to `registry`; both default to the global ones. `ledger` holds
    the tenants' limits. The decision on each candidate is sent for the share `detail_rate` of requests, and only
    if it fits `max_detail_bytes`; totals are always sent.

    With `shadow`, `fit` records what it would do, and the request is rendered as it was given. With `fail_open`,
    a request that cannot be counted or fitted is rendered as it was given, and the error is recorded.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        counter: Counter | None = None,
        tracer_provider: "TracerProvider | None" = None,
        registry: "CollectorRegistry | None" = None,
        ledger: "Ledger | None" = None,
        detail_rate: float = 1.0,
        max_detail_bytes: int = MAX_DETAIL_BYTES,
        shadow: bool = False,
        fail_open: bool = False,
    ) -> None:
        if not isinstance(policy, Policy):
            raise InvalidInput("invalid_policy", "Budgeter takes a Policy. Read one with Policy.load(path).")
        if not 0 <= detail_rate <= 1:
            raise InvalidInput("invalid_request", f"detail_rate must be from 0 to 1, not {detail_rate}.")
        self._fitter = Fitter(
            policy,
            Sinks(Emitter(tracer_provider, registry), Digester.from_environment(), ledger),
            shadow=shadow,
            fail_open=fail_open,
            counter=counter,
            detail_rate=detail_rate,
            max_detail_bytes=max_detail_bytes,
        )
        self._shared = self._fitter.shared

    @property
    def policy(self) -> Policy:
        return self._fitter.policy

    @property
    def ledger(self) -> "Ledger | None":
        return self._shared.ledger

    @ledger.setter
    def ledger(self, ledger: "Ledger | None") -> None:
        self._shared.ledger = ledger

    def allocate(
        self,
        candidates: Iterable[Candidate],
        *,
        conversation: str | None = None,
        task: str | None = None,
        tenant: str | None = None,
    ) -> Context:
        """Select from candidates that the application has counted itself."""
        shared = self._shared
        origin = Origin(
            conversation=_label(conversation),
            task=_label(task),
            tenant=_label(tenant),
            shadow=self._fitter.shadow,
        )
        policy = shared.learning.policy_for(origin)
        try:
            ordered = by_position(candidates)
        except LanescopeError as error:
            shared.recorder.fail(origin, policy, (), error)
            raise
        manifest, span = shared.recorder.allocate(origin, policy, ordered)
        return Context(
            PreparedRequest(
                shared=shared, origin=origin, policy=policy, candidates=ordered, manifest=manifest, span=span
            )
        )

    def fit(
        self,
        messages: Sequence[Any] | str,
        *,
        system: Any = None,
        tools: Sequence[Any] | None = None,
        evidence: Sequence[Any] | None = None,
        memory: Sequence[Any] | None = None,
        demonstrations: Sequence[Any] | None = None,
        summaries: Mapping[int, str] | None = None,
        media_tokens: Mapping[int, int] | None = None,
        conversation: str | None = None,
        task: str | None = None,
        tenant: str | None = None,
        pin: Sequence[int | str] | None = None,
        summarise: Summarise | None = None,
        model: str | None = None,
        max_output_tokens: int | None = None,
    ) -> Context:
        """Select from OpenAI or Anthropic messages, as dicts or SDK objects.

        `evidence` and `memory` take Chunks, strings, or dicts with id, text and score. `summaries` and
        `media_tokens` are keyed by index in `messages`, and `pin` takes such indexes or tool-call ids. `summarise`
        is given the messages that are cut, once for each cut, and its answer is sent in their place. `model` and
        `max_output_tokens` are the call's own, where they differ from the policy's.
        """
        if max_output_tokens is not None and (type(max_output_tokens) is not int or max_output_tokens < 1):
            raise InvalidInput("invalid_request", "max_output_tokens must be a whole number above 0.")
        origin = Origin(
            conversation=_label(conversation),
            task=_label(task),
            tenant=_label(tenant),
            adapter_release=ADAPTER_RELEASE,
            shadow=self._fitter.shadow,
            model=_label(model),
            output_cap=max_output_tokens,
        )
        given = FitArguments(
            messages=[{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages),
            plain_input=isinstance(messages, str),
            system=system,
            tools=tools or (),
            demonstrations=demonstrations or (),
            memory=memory or (),
            evidence=evidence or (),
            retrieves=evidence is not None or memory is not None,
            summaries=summaries or {},
            media_tokens=media_tokens or {},
            pin=pin or (),
        )
        return self._fitter.fit(origin, given, summarise)

    def score(self, call_id: str | None, value: float, *, name: str = "quality") -> None:
        """Rate a call, at any later time and from any process. `call_id` is its `Call.id`. Higher is better."""
        self._shared.score(call_id, value, name)


def _label(value: object) -> str | None:
    """Return `value` as a short, printable string for telemetry."""
    if value is None:
        return None
    return printable(str(value)[:_MAX_LABEL_CHARACTERS])
