"""Proof by running: programs before and after porting."""

import importlib.util

import pytest
import torch

from kit.port import port_source
from tests.isolated import case_names, run_isolated, run_python
from tests.port import keras_cases, xla_cases
from tests.port.running import GPU_PROGRAMS, before, ported, run

needs_xla = pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla")
needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")


@pytest.mark.parametrize("name", GPU_PROGRAMS)
def test_results_are_equal_on_the_cpu(name, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the original would take the GPU")
    monkeypatch.setenv("KIT_DEVICE", "cpu")
    torch.testing.assert_close(run(ported(name)), before(name), atol=0, rtol=0)


def test_code_that_no_longer_runs_anywhere_gives_the_right_value(monkeypatch):
    monkeypatch.setenv("KIT_DEVICE", "cpu")
    source = (
        "import torch\nfrom apex import amp\nfrom torch.autograd import Variable\n"
        "weight = Variable(torch.cuda.FloatTensor([3.0]), requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight], lr=0.25)\n"
        "loss = (weight * torch.ones(1).cuda(0, non_blocking=True)).pow(2).sum()\n"
        "with amp.scale_loss(loss, optimizer) as scaled:\n    scaled.backward()\n"
        "optimizer.step()\nprint(torch.cuda.memory_summary())\ntorch.cuda.synchronize()\n"
        "result = loss.data[0], weight.item()\n"
    )
    assert run(port_source(source).text) == (9.0, 1.5)


@pytest.fixture(scope="module")
def on_xla():
    return run_isolated(xla_cases, KIT_DEVICE="xla", CPU_NUM_DEVICES="8")


@needs_xla
@pytest.mark.parametrize("case", case_names(xla_cases))
def test_on_eight_xla_cores(on_xla, case):
    assert on_xla[case] is None, on_xla[case]


@needs_xla
def test_old_torch_xla_code_trains(tmp_path):
    script, weights = tmp_path / "ported.py", tmp_path / "weights.pt"
    script.write_text(ported("old_xla"))
    done = run_python(script, WEIGHTS=str(weights), CPU_NUM_DEVICES="1")
    assert done.returncode == 0, done.stderr
    # bf16 could not come this close.
    torch.testing.assert_close(torch.load(weights)["weight"], torch.tensor([[1.0, -2, 3]]), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def on_jax():
    return run_isolated(keras_cases, KIT_DEVICE="xla", CPU_NUM_DEVICES="8")


@needs_jax
@pytest.mark.parametrize("case", case_names(keras_cases))
def test_on_eight_jax_devices(on_jax, case):
    assert on_jax[case] is None, on_jax[case]
