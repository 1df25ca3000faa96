"""A form for a notebook's settings. It never waits for input, so "Run all" is not blocked."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from kit.display import frontend
from kit.display.remembered import FILE, Remembered
from kit.display.text import escape, one_line

_STANDARD = {"accelerator": "auto", "epochs": 10, "batch_size": 128, "precision": "auto"}
_CHOICES = {
    "accelerator": ("auto", "cpu", "cuda", "mps", "xla", "tpu"),
    "precision": ("auto", "fp32", "bf16", "fp16"),
}
_POSITIVE = ("epochs", "batch_size", "learning_rate")
_HINT = "A change applies to the cells that you run next, once the running ones have ended."

# "Run all" creates the form again, so changes are kept here. The key includes the default, so that editing
# the default in the code overrides an earlier change in the form.
_changed: dict[tuple[str, str], Any] = {}
# The controls of each form that is on the screen, by its fields.
_shown: dict[tuple[tuple[str, str], ...], dict[str, Any]] = {}


class Settings(SimpleNamespace):
    """The values of a form, as `settings_form` returns them.

    Each field of the form is an attribute, which is updated when you change the field. `vars(settings)` gives
    all the values as a dict.
    """

    __slots__ = ("_note_use",)

    def __getattribute__(self, name: str) -> Any:
        value, values = super().__getattribute__(name), _values(self)
        if (name in values or name == "__dict__") and (note_use := getattr(self, "_note_use", None)):
            note_use([name] if name in values else list(values))
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the values, as `launch` needs. The form then counts all of them as used."""
        return type(self), (), dict(vars(self))

    def __str__(self) -> str:
        return f"Settings: {_listed(_values(self))}"


def _values(settings: Settings) -> dict[str, Any]:
    """Return the values without marking them as used."""
    values: dict[str, Any] = SimpleNamespace.__getattribute__(settings, "__dict__")
    return values


def _listed(values: Mapping[str, Any]) -> str:
    return one_line(", ".join(f"{name}={value!r}" for name, value in values.items()))


class _Field:
    def __init__(self, name: str, given: Any) -> None:
        self.name, self.key, self.default = name, (name, repr(given)), given
        self.choices: tuple[Any, ...] = ()
        if isinstance(given, list | tuple):
            if not given:
                raise ValueError(f"{name} has no choices. Give at least one: the first is the default.")
            self.choices, self.default = tuple(given), given[0]
        elif name in _CHOICES:
            self.choices = tuple(dict.fromkeys((*_CHOICES[name], given)))
        elif not isinstance(given, bool | int | float | str):
            raise TypeError(
                f"{name} must be a number, a bool, text or a list of choices, not {type(given).__name__}."
            )
        self._require(self.default)

    def problem(self, value: Any) -> str:
        if not isinstance(value, int | float) or isinstance(self.default, str):
            return ""
        if self.name in _POSITIVE and not 0 < value < math.inf:
            return f"{self.name} must be above 0, not {value}."
        if not self.choices and self.default > 0 and not value >= 0:
            return f"{self.name} must be 0 or more, not {value}."
        return ""

    def _require(self, value: Any) -> Any:
        if problem := self.problem(value):
            raise ValueError(problem)
        return value

    def parse(self, text: str) -> Any:
        choices = self.choices or ((True, False) if isinstance(self.default, bool) else ())
        if choices:
            if text not in (by_text := {str(choice): choice for choice in choices}):
                raise ValueError(f"{self.name} must be one of {', '.join(by_text)}, not {text!r}.")
            return self._require(by_text[text])
        try:
            value = type(self.default)(text)
        except ValueError:
            kind = "a whole number" if isinstance(self.default, int) else "a number"
            raise ValueError(f"{self.name} must be {kind}, not {text!r}.") from None
        return self._require(value)

    def control(self, value: Any) -> Any:
        import ipywidgets as widgets

        layout = {"width": "130px"}
        if self.choices:
            return widgets.Dropdown(options=[(str(c), c) for c in self.choices], value=value, layout=layout)
        if isinstance(value, bool):
            return widgets.Checkbox(value, indent=False, layout=layout)
        if isinstance(value, str):
            return widgets.Text(value, continuous_update=False, layout={"width": "260px"})
        return (widgets.IntText if isinstance(self.default, int) else widgets.FloatText)(value, layout=layout)


class _Form:
    """The form's widgets, and a line below them with the values that the notebook's code last read."""

    def __init__(self, settings: Settings, fields: list[_Field], remembered: Remembered) -> None:
        import ipywidgets as widgets

        self._values, self._fields, self._remembered = _values(settings), fields, remembered
        self._used, self._is_kept = dict(self._values), True
        self._note, self._record = widgets.HTML(self._hint()), frontend.Slot()
        self._key, boxes = tuple(field.key for field in fields), []
        _shown[self._key] = {field.name: field.control(self._values[field.name]) for field in fields}
        for field in fields:
            control = _shown[self._key][field.name]
            control.observe(partial(self._change, field), "value")
            label = widgets.HTML(f"<b>{escape(field.name.replace('_', ' '))}</b>")
            boxes.append(widgets.VBox([label, control], layout={"margin": "0 10px 0 0"}))
        frontend.show_widget(
            widgets.VBox([widgets.HBox(boxes, layout={"flex_flow": "row wrap"}), self._note])
        )
        self._show_record()

    def note_use(self, names: Iterable[str]) -> None:
        if news := self._unused(names):
            self._used.update(news)
            self._show_record()

    def _unused(self, names: Iterable[str]) -> dict[str, Any]:
        now = {name: self._values[name] for name in names if name in self._used and name in self._values}
        return {name: value for name, value in now.items() if value is not self._used[name]}

    def _change(self, field: _Field, change: Any) -> None:
        # A change during training arrives after the queued cells, which may have created this form again.
        _shown[self._key][field.name].value = change.new
        if problem := field.problem(change.new):
            self._note.value = f"<b>{escape(problem)} It stays {self._values[field.name]}.</b>"
            return
        used = self._used[field.name]
        self._values[field.name] = _changed[field.key] = used if change.new == used else change.new
        self._is_kept = self._remembered.keep(field.name, str(change.new))
        self._note.value = self._hint()
        self._show_record()

    def _hint(self) -> str:
        own = {f.name: self._values[f.name] for f in self._fields if self._values[f.name] != f.default}
        if not own:
            return _HINT
        kept = f"{FILE} keeps it over a restart. For a batch run or another machine"
        how = kept if self._is_kept else "To keep it over a restart"
        code = f"<code>{escape(_listed(own))}</code>"
        return f'{_HINT}<div style="line-height:1.5">{how}, write {code} into the code above.</div>'

    def _show_record(self) -> None:
        text = f"Settings: {_listed(self._used)}"
        if unused := self._unused(self._used):
            text += f"\nChanged in the form, and not used yet: {_listed(unused)}"
        self._record.show({"text/plain": text})


def settings_form(**defaults: Any) -> Settings:
    """Show a form for a notebook's settings, and return their values without waiting for input.

    A change in the form applies to the cells that you run afterwards. Changes are saved in `.kit-forms.json`
    in the working folder, so they survive a restart. Editing a default in the code overrides a saved change.
    Where widgets cannot be used, the values are printed instead.

    Args:
        **defaults: The name and default value of each field. A value is a number, a bool, a string, or a list
            of choices whose first item is the default. The fields `accelerator` and `precision` get their
            choices automatically. With no arguments, the form has those two fields, `epochs` and
            `batch_size`. A number whose default is positive cannot be made negative.

    Returns:
        A `Settings` object with one attribute per field.

    Raises:
        TypeError: A default is of another type.
        ValueError: A list of choices is empty, or `epochs`, `batch_size` or `learning_rate` is not above 0.

    Example:
        >>> from kit.display import settings_form
        >>> settings = settings_form(learning_rate=0.001, optimizer=["adam", "sgd"])
        Settings: learning_rate=0.001, optimizer='adam'
    """
    given = defaults or _STANDARD
    fields = [_Field(name, default) for name, default in given.items()]
    remembered, has_form = Remembered(given), frontend.has_controls()
    earlier = remembered.changes() if has_form else {}
    asked = json.loads(os.environ.get("KIT_SETTINGS") or "{}")
    settings = Settings()
    for field in fields:
        value = field.default
        if field.name in asked:
            value = field.parse(str(asked[field.name]))
        elif field.name in earlier:
            with suppress(ValueError):  # Ignore a value that was made invalid by editing the file.
                value = field.parse(str(earlier[field.name]))
        setattr(settings, field.name, _changed.get(field.key, value))
    if has_form:
        settings._note_use = _Form(settings, fields, remembered).note_use
    else:
        frontend.print_line(str(settings))
    return settings
