"""What the notebooks need of `launch`: their Accelerator, their mapped images, and the workers' outputs."""

import sys

import numpy as np
import pytest
import torch

from kit.display import Dashboard, browse_mistakes, frontend
from kit.pytorch import Accelerator, launch
from kit.pytorch.launching import messages


def test_one_process_uses_the_accelerator_that_it_is_given():
    acc = Accelerator("cpu")
    assert launch(lambda inner: inner is acc, "auto", device=acc)
    with pytest.raises(TypeError, match="Remove the argument seed"):
        launch(print, device=acc, seed=1)


def test_workers_get_its_options_and_their_outputs_arrive_in_order(monkeypatch, capsys):
    def train(acc):
        if acc.is_main:
            print("before")
        with Dashboard(3) as board:
            board.log(loss=0.5)
        if acc.is_main:
            browse_mistakes(np.zeros((2, 8, 8, 1), np.uint8), [0, 1], [1, 1])
            print("after")
        return acc.process_count, acc.precision, acc._strategy.channels_last, torch.initial_seed()

    slots = {}

    def show(slot, data, metadata=None):
        if slot not in slots:
            print("output")
        slots[slot] = data

    for name in ("KIT_PLAIN", "KAGGLE_KERNEL_RUN_TYPE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(frontend, "in_kernel", lambda: True)
    monkeypatch.setattr(frontend.Slot, "show", show)
    acc = Accelerator("cpu", "fp16", seed=7, channels_last=True)
    assert launch(train, 2, device=acc) == (2, "fp16", True, 7)
    assert capsys.readouterr().out.split() == ["before", "output", "output", "output", "after"]
    bar, curves, mistakes = slots.values()
    assert "done after" in bar["text/html"]
    assert "image/png" in curves
    assert "image/png" in mistakes


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere mapped arrays are copied")
def test_mapped_images_are_not_copied_unless_their_file_has_been_replaced(tmp_path):
    def sent(array):
        messages.write(tmp_path / "value", array, refers_to_files=True)
        np.testing.assert_array_equal(messages.read(tmp_path / "value"), np.array(array))
        return (tmp_path / "value.arrays").stat().st_size

    path, numbers = tmp_path / "my pixels.npy", np.arange(60_000).reshape(600, 100)
    np.save(path, numbers)
    mapped, private = np.load(path, mmap_mode="r"), np.load(path, mmap_mode="c")
    assert [sent(view) for view in (mapped, mapped[77:500], np.asarray(mapped)[333])] == [0, 0, 0]
    private[:] = 1
    private.flags.writeable = False
    assert all(sent(view) for view in (mapped[::2], private))
    np.save(tmp_path / "new.npy", -numbers)
    (tmp_path / "new.npy").replace(path)
    assert sent(mapped) == numbers.nbytes
