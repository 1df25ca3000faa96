"""The rules of a run's life cycle. Each holds for every driver, and is judged by an uninterrupted run."""

import contextlib
import fcntl
import functools
import math
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from kit.checkpoints import lifecycle, status
from kit.errors import KitError
from kit.runtime import platforms
from tests.lifecycle.drivers import PROGRAMS, STEPS, session

CELL = "# between the cells"
# Each edit makes another experiment, with the words that must name it.
NOTICED = {
    "a label": ({"X[:, 1:2]": "X[:, 1:2]; Y[11] += 1"}, "y has other contents"),
    "a pixel": ({'"float32")\nY': '"float32"); X[15, 2] += 1 / 255\nY'}, "(x|X) has other contents"),
    "a text": ({CELL: "data.texts[9] = 'texts 9'"}, "was text 9 and is now texts 9"),
    "a file of the same size": ({'"0.5" if': '"0.7" if'}, r"files\[13\] has other contents"),
    "a dataset's attribute": ({CELL: "data.strength = 0.5"}, "strength was 1.0 and is now 0.5"),
    "a transform": ({"x + 0.125": "x - 0.125"}, "shift has other code"),
    "an activation": (
        {"nn.Tanh()": "nn.ReLU()", '"tanh"': '"relu"'},
        "(?i)was tanh and is now relu|make has other",
    ),
    "a dropout rate": ({"0.05, 0.25": "0.05, 0.5"}, "was 0.25 and is now 0.5"),
    "a layer's code": ({"x * SCALE": "x / SCALE"}, "(forward|call) has other code"),
    "a value that a layer uses": ({"2.0, 2": "3.0, 2"}, "SCALE was 2.0 and is now 3.0"),
    "the loss's code": ({"abs(guess - y)": "abs(guess - 2 * y)"}, "(error|loss function) has other code"),
    "a value that the loss uses": ({"2.0, 2": "2.0, 4"}, "POWER was 2 and is now 4"),
    "the learning rate": ({"4, 0.05": "4, 0.02"}, "was 0.05 and is now 0.02"),
    "the batch size": ({"3, 4, 0.05": "3, 2, 0.05"}, "was 4 and is now (2|8)"),
    "the seed": ({"= 0, 3": "= 1, 3"}, "(?i)seed was 0 and is now 1"),
    "the precision": ({'= "fp32"': '= "bf16"'}, "precision was fp32 and is now bf16"),
    "fewer epochs": ({"= 0, 3": "= 0, 1"}, "(?i)epochs (is now 1|was 3 and is now 1)"),
    "a class in settings": ({"alpha = 1": "alpha = 2"}, "alpha was 1 and is now 2"),
    "a Namespace in settings": ({"gamma=3": "gamma=4"}, "gamma was 3 and is now 4"),
    "a dataclass in settings": ({"Config()}": "Config(0.75)}"}, "beta was 0.5 and is now 0.75"),
}
# None of these does.
IGNORED = {
    "nothing": {},
    "comments and formatting": {
        "x * SCALE  # the user's own layer": "(\n  x\n  * SCALE)",
        "def shift(x):": "\n\ndef shift(x: np.ndarray):\n    '''Brighten.'''",
        "abs(guess - y) ** POWER": "abs( guess-y )**POWER  # the loss",
    },
    "the model's cell run twice": {CELL: "make(); make()"},
    "a cache that is already filled": {CELL: "data.row(3); data.row(7)"},
    "the data in another place": {'Path("data").absolute()': 'Path("data").rename("moved").absolute()'},
    "another machine in the settings": {
        "num_workers = 2": "num_workers = 8",
        'device = "cpu"': 'device = "cuda:0"',
        "/first/machine": "/second/disk",
    },
    "rounding in the last bit": {"X[:, 1:2]": "X[:, 1:2]; Y[::2] = np.nextafter(Y[::2], 9)"},
}


@contextlib.contextmanager
def empty_folder():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


@functools.cache
def _whole(driver, edits):
    with empty_folder():
        return session(driver, dict(edits))


def whole(driver, edits=()):
    return _whole(driver, tuple(dict(edits).items()))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@functools.cache
def _left_behind(driver, place, cut):
    with empty_folder():
        session(driver, place=place, cut=cut)
        return contents(".")


def restore_first_session(driver, place, cut):
    """Write the files that the unedited program leaves. Every edit starts from them, so it runs only once."""
    for path, data in _left_behind(driver, place, cut).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def refuses(driver, name, cut):
    """With a path, another experiment is an error that leaves the folder as it was."""
    edits, words = NOTICED[name]
    restore_first_session(driver, "path", cut)
    before = contents("run")
    with pytest.raises(KitError, match=re.compile(words)):
        session(driver, edits)
    assert contents("run") == before


def starts_anew(driver, name, cut):
    """With a name, it trains in a folder of its own, and undoing the edit brings the first one back."""
    edits, words = NOTICED[name]
    restore_first_session(driver, "named", cut)
    second = session(driver, edits, "named")
    assert second[:2] == whole(driver, edits)[:2]
    assert re.search(words, second.said), second.said
    assert 'use kit.Checkpoints("runs/run/run-1", accept_changes=True)' in second.said
    assert session(driver, place="named")[:2] == (whole(driver).result, STEPS - (cut or STEPS))
    assert session(driver, edits, "named")[:2] == (second.result, 0)


def continues(driver, name, place):
    session(driver, place=place, cut=7)
    resumed = session(driver, IGNORED[name], place)
    assert resumed.steps == STEPS - 7
    if name == "rounding in the last bit":
        assert resumed.result == pytest.approx(whole(driver).result, abs=1e-4)
        assert "differs only by rounding" in resumed.said
    else:
        assert resumed.result == whole(driver).result


def a_moved_run_continues(driver, place):
    Path("first").mkdir()
    with contextlib.chdir("first"):
        session(driver, place=place, cut=7)
    shutil.move("first", "second")
    with contextlib.chdir("second"):
        assert session(driver, place=place)[:2] == (whole(driver).result, STEPS - 7)


def more_epochs_continue(driver, place):
    session(driver, {"= 0, 3": "= 0, 2"}, place)
    assert session(driver, place=place)[:2] == (whole(driver).result, STEPS // 3)
    assert session(driver, place=place)[:2] == (whole(driver).result, 0)


def accepted_changes_continue_and_are_remembered(driver, place):
    edits, _ = NOTICED["the learning rate"]
    session(driver, place=place, cut=7)
    accepted = session(driver, edits, place, options="accept_changes=True")
    assert accepted.steps == STEPS - 7
    assert "Continuing with the new settings" in accepted.said
    assert accepted.result != whole(driver).result
    assert session(driver, edits, place)[:2] == (accepted.result, 0)


def what_cannot_be_compared_is_named(driver, place):
    edits = {CELL: "import threading; data.lock = threading.Event()"}
    session(driver, edits, place, cut=7)
    assert re.search(r"Not compared.*lock \(a Event\)", session(driver, edits, place).said)


def an_interrupt_saves_at_the_end_of_the_step(driver, place):
    with pytest.raises(KeyboardInterrupt):
        session(driver, (), place, at_step=lambda step: step == 7 and signal.raise_signal(signal.SIGINT))
    assert session(driver, (), place)[:2] == (whole(driver).result, STEPS - 7)


def the_time_budget_ends_a_session_normally(driver, place):
    with mock.patch.object(time, "time", return_value=time.time()) as clock:
        later = lambda step: setattr(clock, "return_value", clock.return_value + 3600 * (step == 7))  # noqa: E731
        first = session(driver, place=place, at_step=later, options="hours=1")
    assert (first.steps, first.said.count("The time budget is used up")) == (7, 1)
    assert session(driver, place=place)[:2] == (whole(driver).result, STEPS - 7)


def a_folder_in_use_is_refused(driver, place):
    session(driver, place=place, cut=7)
    descriptor = os.open("run" if place == "path" else "runs/run/run-1", os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(KitError, match="Another run is writing"):
            session(driver, place=place)
    finally:
        os.close(descriptor)


def a_rehearsal_neither_reads_nor_leaves_a_run(driver, place):
    for _ in range(2):
        with (
            mock.patch.object(lifecycle, "rehearsal", SimpleNamespace(is_active=lambda: True)),
            mock.patch.object(lifecycle.places, "max_steps", return_value=99),
        ):
            assert session(driver, NOTICED["a label"][0], place).steps == STEPS
        first = session(driver, place=place)
        assert first.result == whole(driver).result
    assert first.steps == 0


@contextlib.contextmanager
def kaggle_version():
    """Start a version of a Kaggle notebook, with the last one's output attached."""
    working, attached = Path("working").absolute(), Path("input/notebooks/owner/slug").absolute()
    if working.exists():
        shutil.rmtree(attached, ignore_errors=True)
        attached.parent.mkdir(parents=True, exist_ok=True)
        working.rename(attached)
    working.mkdir()
    with (
        mock.patch.multiple(platforms, KAGGLE_WORKING=working, KAGGLE_INPUT=attached.parents[2]),
        mock.patch.dict(os.environ, KAGGLE_KERNEL_RUN_TYPE="Batch"),
        mock.patch.object(tempfile, "tempdir", str(working.parent)),
        contextlib.chdir(working),
    ):
        yield attached


def kaggle_versions_hand_on_only_the_runs_own_files(driver, place):
    with kaggle_version():
        session(driver, place=place, cut=4)
    for cut, expected in ((4, 4), (None, 4), (None, 0), (None, 0)):
        with kaggle_version() as attached:
            for record in attached.rglob("kit-run.json"):
                record.with_name("stranger.csv").write_text("")
            last = session(driver, place=place, cut=cut)
            assert last.steps == expected
            assert not list(Path().rglob("stranger.csv"))
    assert last.result == whole(driver).result


def the_status_file_tells_out_of_time_from_finished_and_nothing_restarts(driver, place):
    def later(step):
        clock.return_value += 3600 * (step == 7)

    expected = whole(driver).result, STEPS - 7
    with kaggle_version(), mock.patch.object(time, "time", return_value=time.time()) as clock:
        session(driver, place=place, at_step=later, options="hours=1")
        unfinished = status.read().unfinished
        assert unfinished
    with mock.patch.dict(os.environ):
        status.Session("next", math.inf, unfinished).enter()
        with empty_folder(), kaggle_version(), pytest.raises(KitError, match="would start from step 0"):
            session(driver, place=place)
        with kaggle_version():
            assert session(driver, place=place)[:2] == expected
            runs = status.read().runs
    assert {run.state for run in runs.values()} == {"finished"}
    assert all(runs[folder].resumed for folder in unfinished)


def resume_from_a_place_without_this_run_is_an_error(driver, place):
    Path("empty").mkdir()
    for folder in ("empty", "absent"):
        with pytest.raises(KitError, match=f"no checkpoint of this run in {folder}"):
            session(driver, place=place, options=f"resume_from={folder!r}")
    session(driver, place=place, cut=4)
    assert session(driver, place=place, options="resume_from='absent'").steps == STEPS - 4


def an_attached_run_of_another_experiment_is_an_error_until_it_has_finished(driver, place):
    edits, words = NOTICED["a value that the loss uses"]
    with kaggle_version():
        session(driver, place=place, cut=7)
    with kaggle_version():
        with pytest.raises(KitError, match=f"attached run .* is unfinished.*{words}"):
            session(driver, edits, place)
        assert session(driver, place=place).steps == STEPS - 7
    with kaggle_version():
        anew = session(driver, edits, place)
    assert anew[:2] == whole(driver, edits)[:2]
    assert re.search(words, anew.said)


_OF_A_PLACE = [
    a_moved_run_continues,
    more_epochs_continue,
    accepted_changes_continue_and_are_remembered,
    what_cannot_be_compared_is_named,
    an_interrupt_saves_at_the_end_of_the_step,
    a_folder_in_use_is_refused,
    a_rehearsal_neither_reads_nor_leaves_a_run,
    kaggle_versions_hand_on_only_the_runs_own_files,
    an_attached_run_of_another_experiment_is_an_error_until_it_has_finished,
]
_WITH_OPTIONS = [
    the_time_budget_ends_a_session_normally,
    the_status_file_tells_out_of_time_from_finished_and_nothing_restarts,
    resume_from_a_place_without_this_run_is_an_error,
]


def rules_of(driver):
    """Map the name of each rule to its function."""
    # `autoload` takes no `Checkpoints`, so it has neither their settings, nor a name, nor their time budget.
    is_plain = driver == "autoload"
    rules = {}
    for name in NOTICED:
        for when, cut in (("finished", None), ("unfinished", 9)):
            if not (is_plain and "settings" in name):
                rules[f"refuses {name}, {when}"] = functools.partial(refuses, driver, name, cut)
            if not is_plain:
                rules[f"starts anew for {name}, {when}"] = functools.partial(starts_anew, driver, name, cut)
    for place in ("path",) if is_plain else ("path", "named"):
        rules |= {
            f"ignores {name}, {place}": functools.partial(continues, driver, name, place) for name in IGNORED
        }
        for rule in _OF_A_PLACE if is_plain else _OF_A_PLACE + _WITH_OPTIONS:
            rules[f"{rule.__name__.replace('_', ' ')}, {place}"] = functools.partial(rule, driver, place)
    return rules


RULES = {driver: rules_of(driver) for driver in PROGRAMS}


def check(driver, rule):
    with empty_folder():
        RULES[driver][rule]()


def check_without_tensorflow(driver, rule):
    """Keras imports TensorFlow if it is installed, which takes seconds. Call this only in a Worker."""
    sys.modules["tensorflow"] = None
    check(driver, rule)
