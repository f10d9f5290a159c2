"""What the proxy is to do with calls, and the tracer and interceptor of each service that it has seen."""

from msgspec import Struct
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from prometheus_client import CollectorRegistry

from lanescope.host import forks
from lanescope.intercept.interceptor import Interceptor
from lanescope.prompts.digests import Digester
from lanescope.request.arms import Arms
from lanescope.request.fitting import FitSettings
from lanescope.request.prepared import Sinks
from lanescope.rollouts.following import PolicyFile, Rollout
from lanescope.spend import Ledger
from lanescope.spend.pricing import ReadPrices
from lanescope.telemetry.emitter import Emitter
from lanescope_collector.proxy.conversations import ConversationLimits

MAX_SERVICES = 50  # Later names are recorded as `other`.
_NO_LIMITS = SpanLimits(
    max_span_attributes=SpanLimits.UNSET,
    max_attribute_length=SpanLimits.UNSET,
    max_span_attribute_length=SpanLimits.UNSET,
)


class Rules(Struct, frozen=True):
    """What the proxy does with calls: the policies to shadow or enforce, and the budgets to charge."""

    rollout: Rollout | None = None
    ledger: Ledger | None = None
    conversation_limits: ConversationLimits = ConversationLimits()

    @property
    def may_enforce(self) -> bool:
        """Whether a request may be changed before it goes out. A rollout's file can begin that at any moment."""
        if isinstance(self.rollout, PolicyFile):
            return self.rollout.stage.enforces
        return self.rollout is not None


class Services:
    """Keeps an interceptor for each service, because a service's name is a property of its tracer."""

    def __init__(
        self, rules: Rules, processor: SpanProcessor, registry: CollectorRegistry, read_prices: ReadPrices
    ) -> None:
        self.rules = rules
        self._read_prices = read_prices
        self._processor = processor
        self._registry = registry
        self._interceptors: dict[str, Interceptor] = {}
        self._lock = forks.Lock()

    def interceptor(self, service: str) -> Interceptor:
        with self._lock:
            if service not in self._interceptors and len(self._interceptors) >= MAX_SERVICES:
                service = "other"
            if service not in self._interceptors:
                self._interceptors[service] = self._make(service)
            return self._interceptors[service]

    def _make(self, service: str) -> Interceptor:
        tracing = TracerProvider(
            ALWAYS_ON, Resource({"service.name": service}), shutdown_on_exit=False, span_limits=_NO_LIMITS
        )
        tracing.add_span_processor(self._processor)
        rules = self.rules
        sinks = Sinks(
            emitter=Emitter(tracing, self._registry),
            digester=Digester.from_environment(),
            ledger=rules.ledger,
            read_prices=self._read_prices,
        )
        if rules.rollout is None:
            return Interceptor(sinks)
        return Interceptor(sinks, Arms(rules.rollout, sinks, FitSettings(fail_open=True)))
