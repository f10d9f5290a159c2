"""The entry point for applications: a policy, a counter, and somewhere to report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from lanescope.content.chunks import read_chunks
from lanescope.content.selected import FitArguments, Summarise
from lanescope.counters import Counter
from lanescope.errors import InvalidInput
from lanescope.intercept.attempts import Attempts
from lanescope.intercept.clients import wrap_client
from lanescope.intercept.interceptor import Interceptor
from lanescope.prompts.digests import Digester
from lanescope.providers.render import ADAPTER_RELEASE
from lanescope.request.arms import Arms
from lanescope.request.context import Context, prepared_request_of
from lanescope.request.fitting import MAX_DETAIL_BYTES, FitSettings
from lanescope.request.prepared import Sinks
from lanescope.request.scope import CallScope
from lanescope.rollouts.following import Rollout
from lanescope.rollouts.stage import Stage
from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope.spend import Ledger, RunBudget
from lanescope.telemetry.allocations import Origin
from lanescope.telemetry.emitter import Emitter
from lanescope.telemetry.records import printable

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

Client = TypeVar("Client")
_MAX_LABEL_CHARACTERS = 512
_NO_SCOPE = CallScope()
# This has the innermost open scope of each Budgeter. The mapping is replaced, and never changed.
_scopes: ContextVar["Mapping[Budgeter, CallScope]"] = ContextVar("lanescope_scopes")


class Budgeter:
    """Fits requests to a policy, and records each decision. Share one: it is safe across threads and tasks.

    Given a `Rollout`, it follows that file, and fits each conversation to the policy of its arm.
    With no `counter`, it estimates and learns from the provider's counts.
    Spans go to `tracer_provider` and metrics to `registry`; both default to the global ones. `ledger` holds
    the tenants' limits. The decision on each candidate is sent for the share `detail_rate` of requests, and only
    if it fits `max_detail_bytes`; totals are always sent.

    With `shadow`, `fit` records what it would do, and the request is rendered as it was given. With `fail_open`,
    a request that cannot be counted or fitted is rendered as it was given, and the error is recorded.
    """

    def __init__(
        self,
        policy: Policy | Rollout,
        *,
        counter: Counter | None = None,
        tracer_provider: "TracerProvider | None" = None,
        registry: "CollectorRegistry | None" = None,
        ledger: Ledger | None = None,
        detail_rate: float = 1.0,
        max_detail_bytes: int = MAX_DETAIL_BYTES,
        shadow: bool = False,
        fail_open: bool = False,
    ) -> None:
        if not isinstance(policy, Policy | Rollout):
            message = (
                "Budgeter takes a Policy or a Rollout. Read one with Policy.load(path) or Rollout(path)."
            )
            raise InvalidInput("invalid_policy", message)
        if not 0 <= detail_rate <= 1:
            raise InvalidInput("invalid_request", f"detail_rate must be from 0 to 1, not {detail_rate}.")
        self._sinks = Sinks(
            emitter=Emitter(tracer_provider, registry), digester=Digester.from_environment(), ledger=ledger
        )
        settings = FitSettings(
            fail_open=fail_open, counter=counter, detail_rate=detail_rate, max_detail_bytes=max_detail_bytes
        )
        source = policy if isinstance(policy, Rollout) else Stage(live=policy)
        self._arms = Arms(source, self._sinks, settings, shadow=shadow)

    @property
    def policy(self) -> Policy:
        """The policy or, under a rollout, the live one or else the candidate."""
        return self._arms.policy

    @property
    def ledger(self) -> Ledger | None:
        return self._sinks.ledger

    @ledger.setter
    def ledger(self, ledger: Ledger | None) -> None:
        self._arms.set_ledger(ledger)

    def wrap(self, client: Client) -> Client:
        """Return a copy of an OpenAI or Anthropic client whose calls are all fitted, recorded and charged.

        The client may be sync or async. Give the copy to any framework, and use `scope` to say whose calls they are.
        """
        wrapped: Client = wrap_client(client, self._attempts)
        return wrapped

    @contextmanager
    def scope(
        self,
        *,
        conversation: str | None = None,
        tenant: str | None = None,
        task: str | None = None,
        run: RunBudget | None = None,
        evidence: Sequence[Any] | None = None,
        memory: Sequence[Any] | None = None,
        pin: Sequence[int | str] | None = None,
    ) -> Iterator[None]:
        """Give these to every call in the block, and in the tasks that it starts. They mean what they do in `fit`.

        A nested scope replaces the conversation, tenant and task that it names. It adds its evidence, memory and pins,
        and its calls are charged to its own run and to the outer ones. In a rollout, it keeps the outer conversation's arm.
        """
        if run is not None and not isinstance(run, RunBudget):
            raise InvalidInput("invalid_request", f"run must be a RunBudget, not {type(run).__name__}.")
        inner = CallScope(
            conversation=_label(conversation),
            tenant=_label(tenant),
            task=_label(task),
            runs=() if run is None else (run,),
            evidence=_checked_chunks(evidence, "evidence"),
            memory=_checked_chunks(memory, "memory"),
            pin=(pin,) if isinstance(pin, str | int) else tuple(pin or ()),
        )
        outer_scopes = _scopes.get({})
        _scopes.set({**outer_scopes, self: self._current_scope().nest(inner)})
        try:
            yield
        finally:
            # `reset` would raise in a streaming generator, which can be closed in another context than it began in.
            _scopes.set(outer_scopes)

    def allocate(
        self,
        candidates: Iterable[Candidate],
        *,
        conversation: str | None = None,
        task: str | None = None,
        tenant: str | None = None,
    ) -> Context:
        """Select from candidates that the application has counted itself."""
        scope = self._current_scope()
        origin = Origin(
            conversation=_label(conversation) or scope.conversation,
            task=_label(task) or scope.task,
            tenant=_label(tenant) or scope.tenant,
        )
        context = self._arms.choose(origin, scope.root_conversation, messages=()).allocate(list(candidates))
        prepared_request_of(context).runs = scope.runs
        return context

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
        scope = self._current_scope()
        origin = Origin(
            conversation=_label(conversation) or scope.conversation,
            task=_label(task) or scope.task,
            tenant=_label(tenant) or scope.tenant,
            adapter_release=ADAPTER_RELEASE,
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
        arm = self._arms.choose(origin, scope.root_conversation, given.messages)
        context = arm.fit(scope.add_to(given), summarise)
        prepared_request_of(context).runs = scope.runs
        return context

    def score(self, call_id: str | None, value: float, *, name: str = "quality") -> None:
        """Rate a call, at any later time and from any process. `call_id` is its `Call.id`. Higher is better."""
        self._sinks.score(call_id, value, name)

    @cached_property
    def _attempts(self) -> Attempts:
        return Attempts(Interceptor(self._sinks, self._arms), self._current_scope)

    def _current_scope(self) -> CallScope:
        return _scopes.get({}).get(self, _NO_SCOPE)


def _checked_chunks(given: Sequence[Any] | None, lane: str) -> tuple[Any, ...] | None:
    """Return a copy of a scope's evidence or memory. A bad entry raises here, and not deep inside a framework."""
    if given is None:
        return None
    entries = given if isinstance(given, str | Mapping) else tuple(given)
    read_chunks(entries, lane)
    return tuple(entries)


def _label(value: object) -> str | None:
    """Return `value` as a short, printable string for telemetry."""
    if value is None:
        return None
    return printable(str(value)[:_MAX_LABEL_CHARACTERS])
