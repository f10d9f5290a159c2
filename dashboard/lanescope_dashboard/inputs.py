"""Draws the widgets that edit a page's state, and works out which of them the user has edited.

The browser reports the value of every widget with each message, even the one that a timer sends. Until it has received
a value that the page gave a widget, it reports the old one. Streamlit's `on_change` takes that for an edit, which
undoes the edit that led to the new value. A callback is also lost if the next message cuts its run short.
So edits are found here, at the start of each run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import streamlit as st

from lanescope_dashboard import state


@dataclass
class _Binding:
    """What a widget should show, and what an edit of it does."""

    name: str
    value: Any
    on_change: Callable[[Any], None]
    # The page has replaced these values, and the browser has not yet reported the new one.
    replaced: list[Any] = field(default_factory=list)

    def apply(self, edit: Any) -> None:
        self.on_change(edit)
        # This comes last, so that an edit whose run is cut short is found again by the next.
        self.value = edit
        self.replaced.clear()


def bind(
    name: str, value: Any, on_change: Callable[[Any], None], *, parameter: str = "value"
) -> dict[str, Any]:
    """Return the arguments that make a widget show `value`, and pass each edit to `on_change`.

    `parameter` is the widget's name for its first value.
    """
    return {"key": _register(name, value, on_change), parameter: value}


def bind_selectbox(
    name: str, options: Sequence[str], value: str, on_change: Callable[[Any], None]
) -> dict[str, Any]:
    """Return the arguments of `bind` for a selectbox. `value` is added to the options if they lack it."""
    options = list(dict.fromkeys([*options, value]))
    return {"key": _register(name, value, on_change), "options": options, "index": options.index(value)}


def _register(name: str, value: Any, on_change: Callable[[Any], None]) -> str:
    """Give a widget its value, and return its key.

    Streamlit sends this value only once, and drops it if the run is cut short. A new widget would then show its first
    value, so the caller must make that the same.
    """
    bindings = _bindings()
    binding = _Binding(name=name, value=value, on_change=on_change)
    if name in bindings and state.has_widget(name):
        previous = bindings[name]
        binding.replaced = previous.replaced
        if previous.value != value:
            binding.replaced.append(previous.value)
    # The bindings stay in the order of drawing, which is the order in which edits are applied.
    bindings.pop(name, None)
    bindings[name] = binding
    state.set_widget(name, value)
    return state.widget_key(name)


def apply_edits(page: str) -> None:
    """Apply what the user has edited since the last run. Call this first in each run of the script."""
    note_received_values()
    _apply_new_values()
    # The browser sends a message for each edit. If nothing else explains this one, the user chose an old value again.
    if not state.is_run_explained(page):
        for binding, reported in _reports():
            if reported != binding.value:
                binding.apply(reported)


def note_received_values() -> None:
    """Forget the replaced values of each widget that reports its new one. From now on, they can only be edits."""
    for binding, reported in _reports():
        if reported == binding.value:
            binding.replaced.clear()


def _apply_new_values() -> None:
    for binding, reported in _reports():
        if reported != binding.value and reported not in binding.replaced:
            binding.apply(reported)


def _reports() -> list[tuple[_Binding, Any]]:
    """Return the binding of each widget that is on the page, with the value that the browser reports for it."""
    shown = [binding for binding in list(_bindings().values()) if state.has_widget(binding.name)]
    return [(binding, state.widget_value(binding.name)) for binding in shown]


def _bindings() -> dict[str, _Binding]:
    return state.remembered_or_new("bindings", {})


def button(label: str, on_click: Callable[[], None] = state.update, **widget_options: Any) -> bool:
    """Draw a button. By default, a click only runs the page again with what has been typed."""

    def click() -> None:
        # Streamlit calls this before the script starts, and the edits that came with the click were made before it.
        _apply_new_values()
        on_click()

    return st.button(label, on_click=click, **widget_options)


def choice(
    label: str,
    name: str,
    options: Sequence[str],
    default: str | None = None,
    *,
    style: Literal["selectbox", "segmented_control", "pills"] = "selectbox",
    clears: Sequence[str] = (),
    **widget_options: Any,
) -> str:
    """Draw a choice for the URL parameter `name`, and return its value. A change removes those in `clears`."""
    if default is None:
        default = options[0]
    value = state.get(name, default)
    if value not in options:
        state.warn_unusable(name, f"is not among the choices here, so {default} is shown")
        value = default

    def on_change(chosen: str) -> None:
        state.update(**dict.fromkeys(clears), **{name: chosen})

    if style == "selectbox":
        st.selectbox(label, **widget_options, **bind_selectbox(name, options, value, on_change))
    else:
        binding = bind(name, value, on_change, parameter="default")
        getattr(st, style)(label, options, required=True, **widget_options, **binding)
    return value


def search_box(placeholder: str) -> str:
    """Draw a search box for the URL parameter `q`, and return its text. A new search returns to page 1."""
    binding = bind("q", state.get("q"), lambda typed: state.update(q=typed or None, page=None))
    st.text_input("Search", placeholder=placeholder, **binding)
    return state.get("q").strip()


def pager(page: int, total_rows: int, page_size: int) -> None:
    """Draw the buttons that page through a list, if it has more than one page."""
    pages = math.ceil(total_rows / page_size)
    if pages > 1:
        current = min(page, pages)
        binding = bind("page", current, lambda chosen: state.update(page=str(chosen)), parameter="default")
        st.pagination(pages, **binding)
