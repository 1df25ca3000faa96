"""Visits to real JupyterLab: run all, watch, use every control, restart, save and reopen."""

import json
import re
from importlib.metadata import version

import pytest

from kit.notebook import catalog
from tests.display.lab import CHROMIUM, PATIENCE, open_notebook
from tools.build_notebooks import from_script

pytest.importorskip("jupyterlab")
expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [
    pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH"),
    pytest.mark.skipif(
        version("ipywidgets").startswith("7.") and not version("jupyterlab_widgets").startswith("1."),
        reason="This JupyterLab renders no ipywidgets 7 at all; that takes jupyterlab_widgets 1",
    ),
]

TITLE = "<img src=x> costs $5 or $6"
FORM, TRAINING, BLEND, NOISE, MISTAKES, USE_SETTINGS = range(6)
CELLS = [
    """
import os, pathlib, time
import numpy as np
from kit.display import *
settings = settings_form()
""",
    # Files from the test move the loop on, so that no assertion depends on the machine's speed.
    f"""
def until(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.02)
        yield

with Dashboard(10_000, {TITLE!r}, compiles=True) as board:
    list(until("compiled"))
    for step, _ in enumerate(until("seen"), 1):
        board.advance(32)
        board.log(loss=1 / step, val_loss=2 / step)
""",
    """
images = np.random.default_rng(0).random((40, 8, 8, 3))
blend_slider(images[0], images[1], np.sqrt, np.square)
""",
    "noise_slider(images, np.square)",
    "browse_mistakes(images, np.arange(40) % 2, np.arange(40) % 3, class_names=['cat', '<b>dog', 'eel'])",
    "print('training for', settings.epochs, 'on', settings.accelerator, 'in', os.getpid())",
]


def assert_changes(element, attribute, action=lambda: None):
    before = element.get_attribute(attribute)
    assert before
    action()
    expect(element).not_to_have_attribute(attribute, before)


def test_dashboard_and_controls_work_and_the_saved_notebook_needs_no_kernel(tmp_path):
    expect.set_options(timeout=PATIENCE * 1000)
    with open_notebook(tmp_path, CELLS) as lab:
        lab.run_all()
        training = lab.output(TRAINING)
        expect(training.locator(".kit-dashboard")).to_contain_text("compiling…")
        (tmp_path / "compiled").touch()
        expect(training).to_contain_text("examples/s")
        expect(training).to_contain_text("left")
        assert_changes(training.get_by_role("progressbar"), "aria-valuenow")
        expect(training.locator("svg .curve").first).to_be_visible()
        assert_changes(training.locator("svg .curve").first, "d")
        (tmp_path / "seen").touch()
        expect(lab.output(USE_SETTINGS)).to_contain_text("training for 10 on auto")
        expect(training).to_contain_text(f"{TITLE} done after")
        expect(training.locator("img")).to_have_count(1)

        for index in (BLEND, NOISE):
            handle = lab.output(index).locator(".noUi-handle, .ui-slider-handle")
            picture = lab.output(index).locator("img.widget-image")
            assert_changes(picture, "src", lambda handle=handle: handle.press("ArrowRight"))
        chooser, picture = (lab.output(MISTAKES).locator(part) for part in ("select", "img.widget-image"))
        assert_changes(picture, "src", lambda: chooser.select_option(index=2))
        expect(chooser).to_contain_text("<b>dog (13 of 20 wrong)")

        form = lab.output(FORM)
        form.locator("select").first.select_option(label="cpu")
        form.locator("input").first.fill("7")
        form.locator("input").first.press("Enter")
        expect(form).to_contain_text("not used yet: accelerator='cpu', epochs=7")
        expect(form).to_contain_text("Settings: accelerator='auto', epochs=10")
        lab.run(USE_SETTINGS)
        expect(form).to_contain_text("Settings: accelerator='cpu', epochs=7")
        expect(form).not_to_contain_text("not used yet")
        before = lab.output(USE_SETTINGS).inner_text()
        lab.restart_and_run_all()
        expect(lab.output(USE_SETTINGS)).to_contain_text(re.compile(f"on cpu in (?!{before.split()[-1]})"))
        expect(lab.output(USE_SETTINGS)).to_contain_text("training for 7 on cpu")
        expect(form.locator("input").first).to_have_value("7")

        lab.reopen_without_kernel()
        for index in (FORM, BLEND, NOISE, MISTAKES):
            # JupyterLab still writes its error, and no reader sees it.
            expect(lab.output(index)).to_contain_text("Error displaying widget")
            assert "widget" not in lab.output(index).inner_text()
        assert "Settings: accelerator='cpu', epochs=7" in form.inner_text()
        for index in (BLEND, NOISE, MISTAKES):
            expect(lab.output(index).locator("img")).to_be_visible()
        assert all(url.startswith((lab.address, "data:", "blob:")) for url in lab.requests)

    saved = json.loads((tmp_path / "test.ipynb").read_text(encoding="utf-8"))
    static = [
        [output["data"] for output in cell["outputs"] if "widget-view" not in str(list(output["data"]))]
        for cell in saved["cells"][:USE_SETTINGS]
    ]
    assert "epochs=7" in str(static[FORM])
    assert len(static[TRAINING]) == len(saved["cells"][TRAINING]["outputs"])
    assert "done after" in str(static[TRAINING][0]["text/html"])
    assert all("image/png" in static[index][0] for index in (BLEND, NOISE, MISTAKES))


LAUNCH = """
import pathlib, time
import torch
from kit.pytorch import Accelerator, launch
from kit.trainer import iterators, training
from kit.trainer.training import extensions

def train(acc):
    model = torch.nn.Linear(1, 1)
    batches = iterators.SerialIterator(torch.randn(20_000, 1), 2)
    loss = lambda x: model(x).square().mean()
    updater = training.StandardUpdater(
        batches, torch.optim.SGD(model.parameters(), 1e-3), model, device=acc, loss_func=loss
    )

    def seen(trainer):
        return trainer.observation.get("seen", False)

    def slowly(trainer):
        time.sleep(0.02)
        trainer.observation["loss"] = model.weight.item() ** 2
        trainer.observation["seen"] = acc.broadcast(pathlib.Path("seen").exists())

    trainer = training.Trainer(updater, seen)
    trainer.extend(slowly, priority=1000)
    trainer.extend(extensions.ProgressBar())
    trainer.extend(extensions.PlotReport("loss", trigger=seen))
    print("before the views")
    trainer.run()

launch(train, 2, device=Accelerator("cpu"))
"""


def test_the_first_cell_is_folded_and_a_trainer_in_two_processes_is_live_within_an_interval(tmp_path):
    pytest.importorskip("torch")
    expect.set_options(timeout=PATIENCE * 1000)
    with open_notebook(tmp_path, [from_script(catalog.SCRIPTS / "runtime.py").cells[1], LAUNCH]) as lab:
        first = lab.page.locator(".jp-CodeCell").first
        expect(first).to_contain_text("Get the kit")
        assert first.bounding_box()["height"] < 80
        lab.run_all()
        training = lab.output(1)
        bar, plot = training.locator(".kit-dashboard"), training.locator("svg[role=img]")
        expect(bar).to_contain_text("examples/s")
        for view in (bar, plot) * 3:
            expect(view).not_to_have_text(view.text_content())
        (tmp_path / "seen").touch()
        expect(training).to_contain_text("done after")
        expect(training.locator("img")).to_have_count(1)
        expect(bar).to_have_count(1)
        assert training.inner_text().count("before the views") == 2
