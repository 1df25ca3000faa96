"""The choice of device and precision on hardware that is not here, faked where torch and sysfs report it."""

from types import SimpleNamespace

import pytest
import torch

from kit.errors import KitError
from kit.pytorch import devices
from kit.pytorch.backend import GpuBackend
from kit.pytorch.tpu.backend import TorchTpuBackend


@pytest.fixture
def machine(monkeypatch):
    def arrange(chips=0, backend=None, gpus=0, seen_by_torch=True):
        monkeypatch.delenv("KIT_DEVICE", raising=False)
        monkeypatch.setattr(devices, "find_tpu", lambda: SimpleNamespace(devices=chips) if chips else None)
        monkeypatch.setattr(devices, "torch_tpu_backend", lambda: backend)
        monkeypatch.setattr(devices, "installed_version", lambda name: "2.9.0" if backend == "xla" else None)
        monkeypatch.setattr(devices, "find_gpus", lambda: ["T4"] * gpus)
        seen = torch.device("cuda") if gpus and seen_by_torch else None
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: seen)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus * seen_by_torch)

    return arrange


@pytest.mark.parametrize(
    ("facts", "asked", "device", "processes"),
    [
        ({}, "auto", "cpu", 1),
        ({"gpus": 2}, "auto", "cuda", 2),
        ({"gpus": 2}, "CUDA:1", "cuda:1", 1),
        ({"gpus": 2}, "gpu", "cuda", 2),
        ({"chips": 8, "backend": "xla"}, "auto", "xla", 1),
        ({"chips": 8, "backend": "xla"}, "tpu", "xla", 1),
        ({"chips": 8, "backend": "tpu"}, "auto", "tpu", 8),
        ({"chips": 8}, torch.device("cpu"), "cpu", 1),
    ],
)
def test_choice(machine, facts, asked, device, processes):
    machine(**facts)
    assert (devices.resolve_device(asked), devices.count_eager_devices(device)) == (device, processes)


@pytest.mark.parametrize(
    ("facts", "asked", "message"),
    [
        ({"chips": 1}, "auto", "kit.setup"),
        ({"chips": 1, "backend": "tpu"}, "xla", "TorchTPU replaces it"),
        ({}, "xla", "kit.setup"),
        ({}, "tpu", "no TPU"),
        ({}, "cuda", "0 GPUs"),
        ({}, "mps", "Apple"),
    ],
)
def test_nothing_falls_back_silently(machine, facts, asked, message):
    machine(**facts)
    with pytest.raises(KitError, match=message):
        devices.resolve_device(asked)


def test_a_tpu_that_torchtpu_did_not_register_is_explained(monkeypatch):
    monkeypatch.setattr(torch, "tpu", SimpleNamespace(), raising=False)  # TorchTPU adds it without a chip too
    with pytest.raises(KitError, match="did not register the TPU"):
        TorchTpuBackend()


def test_a_gpu_that_torch_cannot_use_is_announced(machine):
    machine(gpus=1, seen_by_torch=False)
    with pytest.warns(UserWarning, match="Training on the CPU"):
        assert devices.resolve_device("auto") == "cpu"


@pytest.mark.parametrize(("capability", "precision"), [((6, 0), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_a_gpu_gets_bf16_only_where_it_is_native(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=capability[0]))
    assert GpuBackend("cuda:0").best_precision() == precision
