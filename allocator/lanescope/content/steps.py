"""Splits a history into steps, which can only go in or out whole, and finds those that must be sent."""

from collections.abc import Sequence

from msgspec import Struct

from lanescope.content.receipts import CountedContent
from lanescope.content.selected import FitArguments
from lanescope.errors import InvalidInput

# In a long run of user messages, this many at its start, and its last one, count as the task.
OPENING_MESSAGES = 3


class Structure(Struct):
    """A history divided into steps. A step is a user's message, or an answer with the results of its calls."""

    steps: list[list[int]]  # The message indexes of each step. Instructions belong to no step.
    required: set[int]  # The numbers of the steps that must be sent, including the pinned ones.
    pinned: set[int]  # The numbers of the steps that must be sent whole.
    current_turn_start: int  # A message index.


def find_structure(
    messages: Sequence[CountedContent], given: FitArguments, *, keep_first_user: bool
) -> Structure:
    """Split `messages` into steps, and decide which of them are required or pinned."""
    on_wire = given.on_wire
    steps = _split_into_steps(messages)
    pinned_messages = _pinned_messages(messages, given.pin, given.optional_pin)
    if not steps:
        return Structure(steps=[], required=set(), pinned=set(), current_turn_start=len(messages))

    is_question = [messages[step[0]].role == "user" for step in steps]
    questions = [number for number in range(len(steps)) if is_question[number]]
    current_turn = questions[-1] if questions else 0
    pinned = _pinned_steps(steps, is_question, pinned_messages)
    required = {len(steps) - 1}

    # Anthropic lets the user add text to a message of tool results, so their latest words may be in a later step.
    for number in reversed(range(current_turn, len(steps))):
        if any(messages[index].role == "user" and messages[index].speaks for index in steps[number]):
            required.add(number)
            break

    if questions:
        required.add(questions[-1])
        if on_wire:
            required.update(_task_steps(questions[-1], is_question, on_wire=on_wire))
        if keep_first_user:
            first_task = _task_steps(questions[0], is_question, on_wire=on_wire)
            pinned.update(first_task or [questions[0]])
    return Structure(
        steps=steps, required=required | pinned, pinned=pinned, current_turn_start=steps[current_turn][0]
    )


def _pinned_steps(steps: list[list[int]], is_question: Sequence[bool], pinned_messages: set[int]) -> set[int]:
    """Return the steps that hold a pinned message, and the question that each of them answers."""
    pinned: set[int] = set()
    if not pinned_messages:
        return pinned
    question = None
    for number, step in enumerate(steps):
        if is_question[number]:
            question = number
        if not pinned_messages.isdisjoint(step):
            pinned.add(number)
            if question is not None:
                pinned.add(question)
    return pinned


def _task_steps(question: int, is_question: Sequence[bool], *, on_wire: bool) -> list[int]:
    """Return the steps that state the task, from the run of user messages around step `question`.

    Agents send their rules and environment as extra user messages, before or after the task itself.
    """
    first = question
    while first > 0 and is_question[first - 1]:
        first -= 1
    last = question
    while last + 1 < len(is_question) and is_question[last + 1]:
        last += 1
    # A run that nothing answers may be a whole chat log. `fit` would raise if too much of that were required.
    is_unanswered = last + 1 == len(is_question)
    if is_unanswered and not on_wire:
        return []
    opening = range(first, last + 1)[:OPENING_MESSAGES]
    return [*opening, last]


def _pinned_messages(
    messages: Sequence[CountedContent], pin: Sequence[int | str], optional_pin: Sequence[int | str]
) -> set[int]:
    """Return the indexes of the messages that are pinned, of any that declare tools, and of the last compaction."""
    pinned = set()
    index_by_call_id = {}
    if pin or optional_pin:
        for index, message in enumerate(messages):
            for call_id, _ in message.calls:
                index_by_call_id[call_id] = index
    must_match = [pin] if isinstance(pin, str) else pin
    for entry in (*must_match, *optional_pin):
        if type(entry) is int and -len(messages) <= entry < len(messages):
            pinned.add(entry % len(messages))
        elif isinstance(entry, str) and entry in index_by_call_id:
            pinned.add(index_by_call_id[entry])
        elif entry in must_match:
            problem = (
                f"pin has {repr(entry)[:80]}, which is neither an index in messages nor a tool call's id."
            )
            raise InvalidInput("invalid_request", problem)
    pinned.update(index for index, message in enumerate(messages) if message.declares_tools)
    compactions = [index for index, message in enumerate(messages) if message.compacts]
    if compactions:
        pinned.add(compactions[-1])
    return pinned


def _split_into_steps(messages: Sequence[CountedContent]) -> list[list[int]]:
    """Return the message indexes of each step. Raise if a tool call or a result lacks its partner."""
    steps: list[list[int]] = []
    # The index of each call that has no result yet, by call id.
    unanswered: dict[str, int] = {}
    # One answer can take several messages, so an assistant's message starts a step only if the last has ended.
    step_ended = True
    # A tool that the provider runs itself can span messages. Its step lasts until the last one with its id.
    last_index_by_server_id = {
        call_id: index for index, message in enumerate(messages) for call_id in message.server_call_ids
    }
    server_call_end = -1

    for index, message in enumerate(messages):
        if message.role == "system":
            continue
        if message.results:
            for call_id in message.results:
                if unanswered.pop(call_id, None) is None:
                    raise _unpaired_result(index, call_id)
            steps[-1].append(index)
            step_ended = True
            continue

        is_user = message.role == "user"
        if unanswered:
            makes_calls = bool(message.calls or message.server_call_ids)
            if is_user or (step_ended and not makes_calls):
                raise _unpaired_call(index, unanswered)
        starts_step = is_user or (step_ended and not unanswered)
        if starts_step and index > server_call_end:
            steps.append([])
        steps[-1].append(index)

        step_ended = is_user or index == server_call_end
        for call_id in message.server_call_ids:
            server_call_end = max(server_call_end, last_index_by_server_id[call_id])
        for call_id, _ in message.calls:
            unanswered[call_id] = index
    return steps


def _unpaired_result(index: int, call_id: str) -> InvalidInput:
    return InvalidInput(
        "unpaired_tool_result",
        f"messages[{index}] is a result for {call_id!r}, but no such call comes before it. "
        "Pass the message that made the call, or leave the result out.",
    )


def _unpaired_call(index: int, unanswered: dict[str, int]) -> InvalidInput:
    call_id, call_index = next(iter(unanswered.items()))
    return InvalidInput(
        "unpaired_tool_call",
        f"messages[{call_index}] makes the call {call_id!r}, which has no result before messages[{index}]. "
        "Add its result, or leave the call out.",
    )
