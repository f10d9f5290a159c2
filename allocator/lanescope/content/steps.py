"""Splits a history into steps, which can only go in or out whole, and finds those that must be sent."""

from collections.abc import Sequence

from msgspec import Struct

from lanescope.content.receipts import CountedContent
from lanescope.errors import InvalidInput

OPENING_MESSAGES = 3  # Of a longer run of the user's messages, these and the last are the task.


class Structure(Struct):
    steps: list[
        list[int]
    ]  # Of message indexes: a message of the user's, or an answer with its calls' results.
    required: set[int]  # Step numbers.
    pinned: set[int]
    current: int  # The index at which the current turn begins.


def structure(
    messages: Sequence[CountedContent], pin: Sequence[int | str], keep_first_user: bool, on_wire: bool
) -> Structure:
    steps = _steps(messages)
    asks = [messages[step[0]].role == "user" for step in steps]
    question = max((number for number, is_question in enumerate(asks) if is_question), default=0)
    required = {len(steps) - 1, *[question] * any(asks)} if steps else set()
    # Anthropic lets the user speak in the message that carries tool results.
    for number in reversed(range(question, len(steps))):
        if any(messages[index].role == "user" and messages[index].speaks for index in steps[number]):
            required.add(number)
            break
    wanted = _pinned_messages(messages, pin)
    wanted.update(index for index, message in enumerate(messages) if message.declares_tools)
    if compactions := [index for index, message in enumerate(messages) if message.compacts]:
        wanted.add(compactions[-1])
    pinned = set[int]()
    asked = list[int]()
    for number, step in enumerate(steps if wanted else ()):
        asked = [number] if asks[number] else asked
        if not wanted.isdisjoint(step):
            pinned.update([number, *asked])
    if on_wire and any(asks):
        required.update(_task_around(question, asks, on_wire))
    if keep_first_user and any(asks):
        pinned.update(_task_around(asks.index(True), asks, on_wire) or [asks.index(True)])
    return Structure(steps, required | pinned, pinned, steps[question][0] if steps else len(messages))


def _task_around(step: int, asks: Sequence[bool], on_wire: bool) -> list[int]:
    """Agents send their rules and surroundings as more messages of the user's, before the task or after it."""
    first = step
    while first > 0 and asks[first - 1]:
        first -= 1
    last = step
    while last + 1 < len(asks) and asks[last + 1]:
        last += 1
    # A run that nothing answers may be a whole chat log. `fit` would raise if too much of that were required.
    if last + 1 == len(asks) and not on_wire:
        return []
    return [*range(first, last + 1)[:OPENING_MESSAGES], last]


def _pinned_messages(messages: Sequence[CountedContent], pin: Sequence[int | str]) -> set[int]:
    found = set()
    by_call = {name: index for index, each in enumerate(messages) for name, _ in each.calls} if pin else {}
    for entry in [pin] if isinstance(pin, str) else pin:
        if type(entry) is int and -len(messages) <= entry < len(messages):
            found.add(entry % len(messages))
        elif isinstance(entry, str) and entry in by_call:
            found.add(by_call[entry])
        else:
            message = (
                f"pin has {repr(entry)[:80]}, which is neither an index in messages nor a tool call's id."
            )
            raise InvalidInput("invalid_request", message)
    return found


def _steps(messages: Sequence[CountedContent]) -> list[list[int]]:
    steps: list[list[int]] = []
    waiting: dict[str, int] = {}
    last_mention = {name: index for index, message in enumerate(messages) for name in message.pairs}
    closed = True
    open_until = -1
    for index, message in enumerate(messages):
        if message.role == "system":
            continue
        if message.results:
            for call_id in message.results:
                if waiting.pop(call_id, None) is None:
                    raise InvalidInput(
                        "unpaired_tool_result",
                        f"messages[{index}] is a result for {call_id!r}, but no such call comes before it. "
                        "Pass the message that made the call, or leave the result out.",
                    )
            steps[-1].append(index)
            closed = True
            continue
        if waiting and (message.role == "user" or (closed and not message.calls and not message.pairs)):
            call_id, at = next(iter(waiting.items()))
            raise InvalidInput(
                "unpaired_tool_call",
                f"messages[{at}] makes the call {call_id!r}, which has no result before messages[{index}]. "
                "Add its result, or leave the call out.",
            )
        if index > open_until and (message.role == "user" or (closed and not waiting)):
            steps.append([])
        steps[-1].append(index)
        closed = message.role == "user" or index == open_until
        for name in message.pairs:
            open_until = max(open_until, last_mention[name])
        for call_id, _ in message.calls:
            waiting[call_id] = index
    return steps
