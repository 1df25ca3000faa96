"""Kills, XLA and `launch`: each group of cases shares one start of torch."""

import importlib.util
import json
import sys
from functools import partial

import pytest
import torch

from kit.pytorch import Accelerator, launch
from tests import isolated
from tests.trainer import kill_cases, launch_cases, xla_cases
from tests.trainer.programs import rich, run


@pytest.fixture(scope="module")
def kills():
    if sys.platform != "linux":
        pytest.skip("needs a fork that is safe")
    return isolated.run_isolated(kill_cases, OMP_NUM_THREADS="1")


@pytest.mark.parametrize("case", isolated.case_names(kill_cases))
def test_kills(kills, case):
    assert kills[case] is None, kills[case]


@pytest.fixture(scope="module")
def on_xla():
    if importlib.util.find_spec("torch_xla") is None:
        pytest.skip("needs torch_xla")
    return isolated.run_isolated(xla_cases, CPU_NUM_DEVICES="8")


@pytest.mark.parametrize("case", isolated.case_names(xla_cases))
def test_eight_xla_cores(on_xla, case):
    assert on_xla[case] is None, on_xla[case]


def test_two_processes(tmp_path, capsys):
    together = launch(partial(launch_cases.run_all, out=tmp_path), 2, device="cpu", precision="fp32")
    assert capsys.readouterr().out.count("main/accuracy") == len(together)
    alone = launch_cases.train_on_uneven_batches(Accelerator("cpu", "fp32"), tmp_path)
    torch.testing.assert_close(together, alone, rtol=1e-5, atol=1e-6)
    # One process takes up what two saved.
    saved = tmp_path / "case_resume_with_dropout_and_batch_norm" / "whole"
    resumed = run(rich(tmp_path / "alone", "augmented", epochs=4, snapshot={"resume_from": saved}))
    assert resumed.get_extension("LogReport").log[:2] == json.loads((saved / "log").read_text())[:2]
