"""Checkpoints on JAX, with one of eight CPU devices unless a case says otherwise."""

import os
import sys
import tempfile

import numpy as np
import pytest

import kit
from tests.keras.worker import compile_once, run_cases

sys.modules["tensorflow"] = None
os.environ["CPU_NUM_DEVICES"] = "8"
compiled = tempfile.TemporaryDirectory()
compile_once(compiled.name)
eight, one = kit.keras.setup("jax", device="xla"), kit.keras.setup("jax", device="cpu")

from tests.keras import resume_cases, resume_identity, resume_stories  # noqa: E402
from tests.keras.resume_cases import Cut, cut_off  # noqa: E402
from tests.keras.resume_stories import fit, in_a_folder, seeded  # noqa: E402
from tests.keras.resuming import At  # noqa: E402


@in_a_folder
def case_a_run_moves_from_eight_devices_to_one_and_back(folder):
    whole, _ = fit(expected := seeded("adam"), folder / "whole")
    for resume_cases.runtime, epoch in [(eight, 0), (one, 1)]:
        with pytest.raises(Cut):
            fit(seeded("adam"), folder, callbacks=[At(epoch, 3, cut_off)])
    resume_cases.runtime = eight
    history, said = fit(model := seeded("adam"), folder)
    assert "in epoch 2, at iteration 10" in said
    assert len(model.weights[0].value.devices()) == 8
    np.testing.assert_allclose(model.get_weights()[0], expected.get_weights()[0], atol=1e-6)
    np.testing.assert_allclose(history.history["loss"], whole.history["loss"], atol=1e-6)


resume_cases.runtime = one
run_cases(resume_cases, resume_stories, resume_identity, sys.modules[__name__], then=compiled.cleanup)
