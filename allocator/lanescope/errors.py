"""The one base error, and the subclasses that carry numbers."""

from typing import Any


class LanescopeError(Exception):
    """Anything that lanescope refuses. `code` is stable; the message says what to do next."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments, and must still cross a process pool.
        return Exception.__new__, (type(self),), {**self.__dict__, "args": self.args}


class InvalidInput(LanescopeError, ValueError):
    """A malformed value. It is a ValueError, so that msgspec adds its place in the file while decoding."""


class RequiredOverflow(LanescopeError):
    """A required candidate does not fit. `shortfall` more tokens would admit it."""

    def __init__(self, code: str, message: str, *, candidate_id: str, shortfall: int) -> None:
        super().__init__(code, message)
        self.candidate_id = candidate_id
        self.shortfall = shortfall


def typed(error: Exception) -> LanescopeError:
    """Return `error` as a LanescopeError. Of any other error only the class is named: its text can quote the prompt."""
    if isinstance(error, LanescopeError):
        return error
    failure = LanescopeError(
        "layout_failed", f"the request could not be counted or laid out: {type(error).__name__}."
    )
    failure.__cause__ = error
    return failure
