"""Run in a process of their own, on eight XLA cores."""

import pkgutil
from unittest import mock

import pytest

from kit.port import port_source
from kit.port.libraries import XLA_NAMES
from kit.runtime.packages import installed_version, release
from tests.port.running import before, ported, run


def _check(name):
    import torch
    import torch_xla

    seen = []

    def watch(module, inputs):
        seen.append((inputs[0].device.type, torch_xla._XLAC._get_xla_sharding_spec(inputs[0])))

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        after = run(ported(name))
    assert {device for device, _ in seen} == {"xla"}
    assert any(spec.startswith("{devices=[8") for _, spec in seen), seen
    after = {key: value.cpu() for key, value in after.items()}
    torch.testing.assert_close(after, before(name), atol=1e-4, rtol=1e-4)


def case_plain():
    _check("plain")


def case_mixed_precision():
    _check("mixed_precision")


def case_two_optimizers():
    _check("two_optimizers")


def case_own_batches():
    _check("own_batches")


def case_a_compiled_step_is_replayed():
    import torch

    from kit.pytorch.xla.replay.recording import Recording

    with mock.patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as replay:
        after = run(ported("compiled"))
    assert replay.call_count >= 8, "half of the 16 steps should be replayed"
    after = {key: value.cpu() for key, value in after.items()}
    torch.testing.assert_close(after, before("compiled"), atol=1e-4, rtol=1e-4)


def case_the_seed_reaches_dropout():
    source = (
        "import torch\ntorch.manual_seed(5)\n"
        "result = torch.nn.functional.dropout(torch.ones(64).cuda()).cpu()\n"
    )
    first, second = (run(port_source(source).text) for _ in range(2))
    assert first.equal(second)
    assert not first.equal(run(port_source(source.replace("(5)", "(6)")).text))


def case_the_names_called_removed_are_absent():
    assert pkgutil.resolve_name("torch_xla.core.xla_model.optimizer_step")
    assert all(pkgutil.resolve_name(old.new) for old in XLA_NAMES.values() if old.status)
    for name in (name for name, old in XLA_NAMES.items() if old.fix):
        if name == "torch_xla.amp.GradScaler" and release(installed_version("torch_xla")) < (2, 9):
            assert pkgutil.resolve_name(name)  # Kaggle's 2.8 is the last release that has it
            continue
        with pytest.raises((ImportError, AttributeError)):
            pkgutil.resolve_name(name)
