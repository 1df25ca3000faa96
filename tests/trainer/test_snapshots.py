import errno
import json
import os
import resource
import signal
import threading
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from kit.errors import KitError
from kit.trainer import training
from kit.trainer.training import extensions, triggers
from kit.trainer.training.extensions import snapshot_writers
from tests.trainer.programs import Classifier, files, run, signal_at, simple, weights

WRITERS = [snapshot_writers.SimpleWriter, snapshot_writers.ThreadWriter]


def saving(out, epochs=3, *, trainer_options=None, **options):
    trainer = simple(out, (epochs, "epoch"), **(trainer_options or {}))
    trainer.extend(extensions.snapshot(**options))
    return trainer


def loaded_from(trainer):
    return run(trainer).get_extension("snapshot").loaded_from.name


def test_an_object_is_saved_as_its_plain_state_dict(tmp_path):
    def build():
        trainer = simple(tmp_path)
        model = trainer.updater.get_all_models()["main"]
        trainer.extend(extensions.snapshot_object(model, "models/{.updater.epoch}.pt", autoload=True))
        return trainer

    trained, fresh = run(build()), build()
    Classifier().load_state_dict(torch.load(tmp_path / "models" / "2.pt"))
    fresh.get_extension("snapshot_object").initialize(fresh)
    torch.testing.assert_close(weights(fresh), weights(trained), rtol=0, atol=0)


def test_savefun_condition_and_a_name_from_a_function(tmp_path):
    answers = iter([True, False, True])
    options = {"filename": lambda t: f"at_{t.updater.epoch}", "condition": lambda: next(answers)}
    run(saving(tmp_path, savefun=lambda state, path: Path(path).write_text(state["format"]), **options))
    assert files(tmp_path) == ["at_1", "at_3"]
    assert (tmp_path / "at_3").read_text() == "kit.trainer"


@pytest.mark.parametrize("wanted", [False, True])
def test_snapshot_on_error(tmp_path, wanted):
    trainer = saving(tmp_path, snapshot_on_error=wanted)
    trainer.extend(lambda _: 1 / 0, trigger=(2, "iteration"))
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    assert files(tmp_path) == ["snapshot_iter_2"] * wanted


def test_an_interrupt_does_not_overwrite_the_best_snapshot(tmp_path):
    trainer = simple(tmp_path)
    trainer.extend(extensions.snapshot(filename="best"), trigger=triggers.MinValueTrigger("main/loss"))
    signal_at(trainer, 5)
    with pytest.raises(KeyboardInterrupt):
        trainer.run()
    assert torch.load(tmp_path / "best")["updater"]["iteration"] == 4
    assert files(tmp_path) == ["best", "snapshot_iter_5"]


class Keeper(training.Extension):
    def __init__(self, state=None):
        self.state = state

    def __call__(self, trainer):
        pass

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_extensions_state_comes_back_as_it_was(tmp_path):
    state = {
        "array": np.arange(6, dtype=np.uint16).reshape(2, 3).T,
        "empty": np.zeros((0, 2)),
        "words": np.array(["a", "bc"]),
        "scalar": np.float32(0.1),
        "recent": deque([1, (2, None)], 5),
        np.int64(3): {4},
        "path": Path("a"),
    }
    first, second = saving(tmp_path), saving(tmp_path, autoload=True)
    first.extend(Keeper(state))
    second.extend(Keeper())
    first.run()
    loaded = run(second).get_extension("Keeper").state
    np.testing.assert_equal(loaded, state)
    assert list(map(type, loaded.values())) == list(map(type, state.values()))
    assert (loaded["array"].dtype, loaded["recent"].maxlen, loaded["array"].flags.writeable) == (
        np.uint16,
        5,
        True,
    )
    first.extend(Keeper({"thing": object()}))
    with pytest.raises(TypeError, match=r"\['Keeper_1'\]\['state'\]\['thing'\] holds a object"):
        first.state_dict()


SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda t: 1 / (1 + t)),
    lambda o: lr_scheduler.MultiStepLR(o, [2, 6]),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=12),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 7)], [5]
    ),
    lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.ConstantLR(o), lr_scheduler.StepLR(o, 3)]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
]


@pytest.mark.parametrize("make", SCHEDULERS)
def test_any_scheduler_resumes(tmp_path, make):
    def train(out, epochs):
        trainer = saving(out, epochs, autoload=True)
        trainer.extend(make(trainer.updater.get_optimizer("main")), trigger=(1, "iteration"))
        return weights(run(trainer))

    train(tmp_path / "cut", 1)
    torch.testing.assert_close(train(tmp_path / "cut", 3), train(tmp_path / "whole", 3), rtol=0, atol=0)


def test_a_lazy_model_resumes(tmp_path):
    def build(epochs):
        model = Classifier()
        model.net[0] = nn.LazyLinear(8)
        return saving(tmp_path, epochs, autoload=True, trainer_options={"model": model})

    trained = run(build(1))
    torch.testing.assert_close(weights(run(build(1))), weights(trained), rtol=0, atol=0)


def flip_a_weight(data, path):
    start = data.index(torch.load(path)["updater"]["models"]["main"]["net.0.weight"].numpy().tobytes())
    return data[:start] + bytes([data[start] ^ 1]) + data[start + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda d, _: b"", lambda d, _: d[: len(d) // 2], lambda d, _: bytes(len(d)), flip_a_weight]
)
def test_a_damaged_snapshot_gives_way_to_the_one_before(tmp_path, damage):
    run(saving(tmp_path))
    newest = tmp_path / "snapshot_iter_12"
    newest.write_bytes(damage(newest.read_bytes(), newest))
    with pytest.warns(UserWarning, match="damaged snapshot .*snapshot_iter_12"):
        assert loaded_from(saving(tmp_path, autoload=True)) == "snapshot_iter_8"


def test_with_no_readable_snapshot_training_does_not_start_anew(tmp_path):
    (tmp_path / "snapshot_iter_4").write_text("?")
    with pytest.raises(KitError, match="No snapshot can be read"), pytest.warns(UserWarning, match="damaged"):
        run(saving(tmp_path, autoload=True))


def test_the_newest_is_known_by_its_number_and_not_its_date(tmp_path):
    run(saving(tmp_path))
    os.utime(tmp_path / "snapshot_iter_12", (0, 0))
    assert loaded_from(saving(tmp_path, autoload=True)) == "snapshot_iter_12"


def test_a_place_to_resume_from_that_holds_nothing_is_refused(tmp_path):
    with pytest.raises(KitError, match=r"no checkpoint of this run in .*absent"):
        run(saving(tmp_path, resume_from=tmp_path / "absent"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Classifier(width=9)}, "net.0.out_features was 8 and is now 9"),
        ({"model": Classifier(norm=True)}, "net.1 was Identity and is now BatchNorm1d"),
        ({"rows": 21}, "had 20 rows and now has 21"),
    ],
)
def test_a_snapshot_of_something_else_is_refused_and_changes_nothing(tmp_path, options, message):
    run(saving(tmp_path))
    trainer = saving(tmp_path, autoload=True, n_retains=1, trainer_options=options)
    before = {name: tensor.clone() for name, tensor in weights(trainer).items()}
    with pytest.raises(KitError, match=f"Cannot resume from .*snapshot_iter_12.*{message}"):
        trainer.run()
    torch.testing.assert_close(weights(trainer), before)
    assert len(files(tmp_path)) == 3


def test_other_states_are_refused(tmp_path):
    trainer = simple(tmp_path)
    state = trainer.state_dict()
    with pytest.raises(KitError, match="not a snapshot of a kit Trainer"):
        trainer.load_state_dict(weights(trainer))
    with pytest.raises(KitError, match=r"version 3.*Update the kit"):
        trainer.load_state_dict({**state, "version": 3})
    with pytest.raises(KitError, match=r"another model: its net.0.weight has the shape \(8, 4\)"):
        simple(tmp_path, model=Classifier(width=9)).load_state_dict(state)
    with pytest.raises(KitError, match=r"another model: it lacks \['net.1.weight'"):
        simple(tmp_path, model=Classifier(norm=True)).load_state_dict(state)
    state["updater"]["optimizer_types"]["main"] = "Adam"
    with pytest.raises(KitError, match="its type is Adam, but the program now uses SGD"):
        trainer.load_state_dict(state)


@pytest.mark.parametrize("writer", WRITERS)
def test_retention_removes_only_its_own_older_files(tmp_path, writer):
    out = tmp_path / "run [1]"
    strangers = [f"snapshot_iter_{end}" for end in ("best", "1.bak", "1.5", "01", "1_2", "999", "")]
    strangers += ["my_snapshot_iter_1", ".kit-partial-0a1b2c3d-model.pth"]
    (out / "snapshot_iter_2").mkdir(parents=True)
    for name in [*strangers, ".kit-partial-0a1b2c3d-snapshot_iter_3"]:
        (out / name).write_text("")
    run(saving(out, 4, n_retains=2, writer=writer()))
    assert files(out) == sorted([*strangers, "snapshot_iter_2", "snapshot_iter_12", "snapshot_iter_16"])


def test_retention_with_a_formatted_name(tmp_path):
    name = "{0.label}-{0.updater.epoch:03}-{0.observation[main/loss]:.2f}.pt"
    (tmp_path / "b-001-0.50.pt").write_text("")
    trainer = saving(tmp_path, filename=name, n_retains=1)
    trainer.label = "a"
    run(trainer)
    assert files(tmp_path) == [name.format(trainer), "b-001-0.50.pt"]


@contextmanager
def files_limited_to(size):
    """The kernel then refuses longer writes, as on a full disk."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (size(), limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_keeps_the_last_good_snapshot(tmp_path, writer, capsys):
    run(saving(tmp_path, 1))
    trainer = saving(tmp_path, autoload=True, n_retains=1, writer=writer())
    with files_limited_to(lambda: 5000) as fill_disk:
        fill_disk()
        with pytest.raises(OSError, match=r"no space for .*snapshot_iter_8.*Earlier checkpoints are intact"):
            trainer.run()
    assert files(tmp_path) == ["snapshot_iter_4"]
    assert loaded_from(saving(tmp_path, autoload=True)) == "snapshot_iter_4"


def test_a_full_disk_leaves_a_readable_log(tmp_path, capsys):
    trainer = simple(tmp_path, (3, "epoch"))
    trainer.extend(extensions.LogReport())
    with files_limited_to(lambda: (tmp_path / "log").stat().st_size + 20) as fill_disk:
        trainer.extend(fill_disk, trigger=(2, "epoch"))
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            trainer.run()
    assert len(json.loads((tmp_path / "log").read_text())) == 2


def test_a_background_writer_saves_the_state_of_its_moment(tmp_path):
    training_went_on = threading.Event()

    def slow_save(state, path):
        assert training_went_on.wait(60)
        torch.save(state, path)

    trainer = saving(tmp_path / "a", 2, writer=snapshot_writers.ProcessQueueWriter(slow_save))
    trainer.extend(lambda _: training_went_on.set(), trigger=(7, "iteration"))
    trainer.run()
    saved = torch.load(tmp_path / "a" / "snapshot_iter_4")["updater"]["models"]["main"]
    torch.testing.assert_close(saved, weights(run(saving(tmp_path / "b", 1))), rtol=0, atol=0)


def test_any_callable_is_a_writer(tmp_path):
    calls = []
    run(saving(tmp_path, 1, writer=lambda filename, outdir, state: calls.append((filename, outdir))))
    assert calls == [("snapshot_iter_4", str(tmp_path))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"savefun": "name"}, "filename="),
        ({"savefun": torch.save, "writer": print}, "either"),
        ({"target": 5}, "no state_dict"),
        ({"filename": str, "autoload": True}, "format string"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        extensions.snapshot(**options)
