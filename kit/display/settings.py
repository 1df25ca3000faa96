"""A form for a notebook's settings that never holds up "Run all"."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from kit.display import frontend
from kit.display.text import escape, one_line

_STANDARD = {"accelerator": "auto", "epochs": 10, "batch_size": 128, "precision": "auto"}
_CHOICES = {
    "accelerator": ("auto", "cpu", "cuda", "mps", "xla", "tpu"),
    "precision": ("auto", "fp32", "bf16", "fp16"),
}
_POSITIVE = ("epochs", "batch_size", "learning_rate")

# "Run all" runs the form's cell again, so changes are kept here. The key holds the default, so that editing
# it in the code overrules an earlier change in the form.
_changed: dict[tuple[str, str], Any] = {}


class Settings(SimpleNamespace):
    """The values of a form, as attributes that follow it. `vars(settings)` gives a dict."""

    def __str__(self) -> str:
        return "Settings: " + ", ".join(f"{name}={value!r}" for name, value in vars(self).items())


def _choices(name: str, given: Any) -> tuple[Any, ...]:
    if isinstance(given, list | tuple):
        if not given:
            raise ValueError(f"{name} has no choices. Give at least one: the first is the default.")
        return tuple(given)
    if name in _CHOICES:
        return tuple(dict.fromkeys((*_CHOICES[name], given)))
    if not isinstance(given, bool | int | float | str):
        raise TypeError(
            f"{name} must be a number, a bool, text or a list of choices, not {type(given).__name__}."
        )
    return ()


def _objection(name: str, value: Any) -> str:
    is_number = isinstance(value, int | float)
    if name in _POSITIVE and is_number and not 0 < value < math.inf:
        return f"{name} must be above 0, not {value}."
    return ""


def _control(value: Any, choices: tuple[Any, ...]) -> Any:
    import ipywidgets as widgets

    layout = {"width": "130px"}
    if choices:
        return widgets.Dropdown(options=[(str(c), c) for c in choices], value=value, layout=layout)
    if isinstance(value, bool):
        return widgets.Checkbox(value, indent=False, layout=layout)
    if isinstance(value, str):
        return widgets.Text(value, layout=layout)
    return (widgets.IntText if isinstance(value, int) else widgets.FloatText)(value, layout=layout)


def _show_form(settings: Settings, given: dict[str, Any]) -> None:
    import ipywidgets as widgets

    hint = "A change applies to the cells that you run next."
    note, record = widgets.HTML(hint), frontend.Slot()

    def follow(name: str) -> Callable[[Any], None]:
        def changed(change: Any) -> None:
            if objection := _objection(name, change.new):
                note.value = f"<b>{escape(objection)} It stays {getattr(settings, name)}.</b>"
                return
            setattr(settings, name, change.new)
            _changed[name, repr(given[name])] = change.new
            note.value = hint
            record.show({"text/plain": one_line(settings)})

        return changed

    fields = []
    for name, value in vars(settings).items():
        control = _control(value, _choices(name, given[name]))
        control.observe(follow(name), "value")
        label = widgets.HTML(f"<b>{escape(name.replace('_', ' '))}</b>")
        fields.append(widgets.VBox([label, control], layout={"margin": "0 10px 0 0"}))
    form = widgets.VBox([widgets.HBox(fields, layout={"flex_flow": "row wrap"}), note])
    frontend.Slot().show_widget(form, "Run this cell to change the settings in a form.")
    record.show({"text/plain": one_line(settings)})


def settings_form(**defaults: Any) -> Settings:
    """Show a field for each keyword and return the values at once. A list gives choices, the first chosen.

    `accelerator` and `precision` come with their choices. With no keywords, the form has those two,
    `epochs` and `batch_size`.
    """
    given = defaults or _STANDARD
    settings = Settings()
    for name, default in given.items():
        choices = _choices(name, default)
        value = choices[0] if isinstance(default, list | tuple) else default
        if objection := _objection(name, value):
            raise ValueError(objection)
        setattr(settings, name, _changed.get((name, repr(default)), value))
    if frontend.is_live():
        _show_form(settings, given)
    else:
        frontend.print_line(str(settings))
    return settings
