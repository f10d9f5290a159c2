"""The cost formula as SQL. It is run on terms that write themselves out, so the views cannot drift from the ledger."""

from lanescope.models.cost import Counts, Rates, cost, input_cost


class _Term:
    """A SQL expression. Arithmetic on it builds a longer expression."""

    def __init__(self, sql: str) -> None:
        self.sql = sql

    def __str__(self) -> str:
        return self.sql

    def __add__(self, other: object) -> "_Term":
        return _Term(f"({self} + {other})")

    def __sub__(self, other: object) -> "_Term":
        return _Term(f"({self} - {other})")

    def __mul__(self, other: object) -> "_Term":
        return _Term(f"{self} * {other}")

    def __truediv__(self, other: object) -> "_Term":
        return _Term(f"({self} / {other})")


def _larger(first: object, second: object) -> _Term:
    return _Term(f"greatest({first}, {second})")


def _counts(total: str, output: str, *others: str) -> Counts:
    return Counts(_Term(total), _Term(output), *(_Term(f"coalesce({name}, 0)") for name in others))


_RATES = Rates._make(_Term(f"{name}_price") for name in Rates._fields)
_CACHED = ("cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens")
_CALL = _counts("billed_input_tokens", "coalesce(billed_output_tokens, 0)", *_CACHED, "web_searches")
_UNCACHED = _counts("input_tokens", "0", "0", "0", "0")
_LOST = _counts("lost_tokens", "0", "0", "lost_written_tokens", "lost_written_1h_tokens")
_HAD_IT_BEEN_READ = _counts("lost_tokens", "0", "lost_tokens", "0", "0")

FORMULAS = {
    "cost": str(cost(_CALL, _RATES, _larger)),
    "input_cost": str(input_cost(_CALL, _RATES, _larger)),
    "uncached_cost": str(input_cost(_UNCACHED, _RATES, _larger)),
    "lost_cost": str(input_cost(_LOST, _RATES, _larger) - input_cost(_HAD_IT_BEEN_READ, _RATES, _larger)),
}
