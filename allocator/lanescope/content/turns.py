"""Finds the structure of a history: what must be sent, and what can only go in or out together."""

from collections.abc import Sequence

from msgspec import Struct

from lanescope.content.receipts import Counted
from lanescope.errors import InvalidInput


class Structure(Struct):
    groups: dict[int, str]  # By message index.
    required: set[int]
    current: int  # Where the current turn begins.


class _Turn(Struct):
    opener: list[int]  # The user's message. Empty for what comes before the first one.
    steps: list[list[int]] = []  # Each is what the assistant said, with the results of its calls.


def structure(messages: Sequence[Counted]) -> Structure:
    *past, current = _turns(messages)
    units: list[list[int]] = []
    for turn in past:
        if turn.opener:
            # The question goes with its final answer. That pair ranks as newer than the tool steps between
            # them, so a cut takes those first and what is sent always starts on a user turn.
            units += [*turn.steps[:-1], turn.opener + (turn.steps[-1] if turn.steps else [])]
        elif turn.steps:
            units.append([index for step in turn.steps for index in step])
    units += current.steps
    required = {*current.opener, *(current.steps[-1] if current.steps else ())}
    # Anthropic lets the user speak in the message that carries tool results.
    spoken = [i for step in current.steps for i in step if messages[i].role == "user" and messages[i].speaks]
    required.update(spoken[-1:])
    groups = {index: f"turn:{unit[0]}" for unit in units if len(unit) > 1 for index in unit}
    start = current.opener or (current.steps[0] if current.steps else [len(messages)])
    return Structure(groups, required, start[0])


def _turns(messages: Sequence[Counted]) -> list[_Turn]:
    turns = [_Turn([])]
    waiting: dict[str, int] = {}
    answered = False
    for index, message in enumerate(messages):
        steps = turns[-1].steps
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
            answered = True
            continue
        if waiting and (message.role == "user" or (answered and not message.calls)):
            call_id, at = next(iter(waiting.items()))
            raise InvalidInput(
                "unpaired_tool_call",
                f"messages[{at}] makes the call {call_id!r}, which has no result before messages[{index}]. "
                "Add its result, or leave the call out.",
            )
        if message.role == "user":
            turns.append(_Turn([index]))
        elif not steps or (answered and not waiting):
            steps.append([index])
        else:
            steps[-1].append(index)
        answered = False
        for call_id, _ in message.calls:
            waiting[call_id] = index
    return turns
