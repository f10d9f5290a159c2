"""The figures by which two releases, or two arms, are compared."""

from typing import Literal

from msgspec import Struct

from lanescope_collector import wording

SCORE_PREFIX = "score:"


class Measure(Struct, frozen=True):
    label: str
    unit: Literal["rate", "share", "number", "usd", "score"]
    higher_is_better: bool = False

    @property
    def is_rate(self) -> bool:
        """Whether it counts events that may be rare."""
        return self.unit == "rate"

    def format(self, value: float | None) -> str:
        if value is None:
            return wording.UNKNOWN
        if self.unit in ("rate", "share"):
            return wording.share(value)
        if self.unit == "usd":
            return wording.usd(value)
        if self.unit == "score":
            return f"{value:.3g}"
        if 10 <= abs(value) < 100:
            return f"{value:.1f}"
        return wording.number(value)

    def format_change(self, value: float | None) -> str:
        if value is None:
            return wording.UNKNOWN
        sign = "−" if value < 0 else "+"
        return sign + self.format(abs(value))


MEASURES = {
    "failure_rate": Measure("Requests that failed to fit", "rate"),
    "provider_error_rate": Measure("Provider errors", "rate"),
    "truncated_rate": Measure("Answers cut off", "rate"),
    "calls_per_conversation": Measure("Calls per conversation", "number"),
    "cost_per_conversation_usd": Measure("Cost per conversation", "usd"),
    "compactions_per_conversation": Measure("Compactions per conversation", "number"),
    "input_tokens": Measure("Input tokens per call", "number"),
    "cost_usd": Measure("Cost per call", "usd"),
    "latency_ms": Measure("Latency of a call (ms)", "number"),
    "starved_rate": Measure("Requests with a starved lane", "rate"),
    "dropped_candidates": Measure("Candidates dropped per request", "number"),
    "selected_tokens": Measure("Selected tokens per request", "number"),
    "stranded_tokens": Measure("Stranded tokens per request", "number"),
    "token_error": Measure("Mean token error (tokens)", "number"),
    "token_hit_rate": Measure("Token hit rate", "share", higher_is_better=True),
    "prefix_hit_rate": Measure("Prefix hit rate", "share", higher_is_better=True),
    "output_use": Measure("Output reserve use", "share"),
}


def measure_of(figure: str) -> Measure:
    if figure.startswith(SCORE_PREFIX):
        return Measure(f"Score: {figure.removeprefix(SCORE_PREFIX)}", "score", higher_is_better=True)
    return MEASURES[figure]
