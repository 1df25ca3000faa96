import time
from types import SimpleNamespace

import pytest

from kit.display import dashboard, frontend, pictures, remembered, settings

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    for name in ("KIT_PLAIN", "KAGGLE_KERNEL_RUN_TYPE", "RANK", "KIT_SETTINGS", "JPY_SESSION_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(settings, "_changed", {})
    monkeypatch.setattr(remembered, "FILE", str(tmp_path / "forms.json"))


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test adds to `clock.now`."""
    clock = SimpleNamespace(now=time.monotonic() // 1)
    for module in (dashboard, frontend):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


class Cell:
    """The outputs of a notebook cell. The widgets and figures are real, but there is no kernel."""

    def __init__(self):
        self.outputs = []
        self.figure = None

    def display(self, data, **_):
        index = len(self.outputs)
        self.outputs.append(data)
        return SimpleNamespace(update=lambda data, **_: self.outputs.__setitem__(index, data))

    def of_type(self, mime):
        return [output[mime] for output in self.outputs if mime in output]

    def widgets(self, kind):
        from ipywidgets.widgets import widget as module

        made = getattr(module, "_instances", None) or module.Widget.widgets  # Version 8, or 7.

        def walk(widget):
            yield widget
            for child in getattr(widget, "children", ()):
                yield from walk(child)

        shown = [part for view in self.of_type(WIDGET) for part in walk(made[view["model_id"]])]
        return [widget for widget in shown if type(widget).__name__ == kind]

    def texts(self):
        from matplotlib.text import Text

        return [text.get_text() for text in self.figure.findobj(Text) if text.get_text()]

    def images(self):
        return [image.get_array() for image in self.figure.axes[0].images]

    def curves(self):
        return [[line.get_xydata().tolist() for line in axes.lines] for axes in self.figure.axes]


@pytest.fixture
def cell(monkeypatch):
    """A live notebook cell. `cell.figure` is the figure drawn last."""
    ipython_display = pytest.importorskip("IPython.display")
    cell, to_png = Cell(), pictures.to_png

    def record(figure):
        cell.figure = figure
        return to_png(figure)

    monkeypatch.setattr(frontend, "in_kernel", lambda: True)
    monkeypatch.setattr(ipython_display, "display", cell.display)
    monkeypatch.setattr(pictures, "to_png", record)
    return cell
