import os
import re
import sys
from pathlib import Path

import pytest

from kit.runtime import gpu, platforms, tpu
from kit.runtime.choice import torch_tpu_backend
from kit.runtime.machine import read_memory
from kit.runtime.packages import installed_version, release
from kit.runtime.tools import ToolOutput, run_tool
from tests.runtime.recorded import machine


@pytest.mark.parametrize(
    ("name", "platform", "batch", "hours", "kept", "chips", "gpus"),
    [
        ("colab-cpu", "colab", False, 12, None, None, 0),
        ("colab-t4", "colab", False, 12, None, None, 1),
        ("colab-tpu-xla", "colab", False, 12, None, ("v5e", 1, 1), 0),
        ("colab-tpu-node", "colab", False, 12, None, None, 0),
        ("kaggle-t4x2", "kaggle", False, 12, Path("/kaggle/working"), None, 2),
        ("kaggle-v5e-8", "kaggle", False, 9, Path("/kaggle/working"), ("v5e", 8, 8), 0),
        ("kaggle-offline", "kaggle", True, 9, Path("/kaggle/working"), ("v5e", 8, 8), 0),
        ("laptop", "local", False, None, Path(), None, 0),
    ],
)
def test_recorded_machines(name, platform, batch, hours, kept, chips, gpus):
    found = machine(name)
    assert found.platform == platforms.Platform(platform, batch, hours, kept)
    assert found.tpu == (chips and tpu.Tpu(*chips))
    assert len(found.gpus) == gpus


def test_drive_is_kept_once_mounted():
    assert machine("colab-t4", drive_mounted=True).platform.kept_folder == Path("/content/drive/MyDrive")


def test_misleading_variables_prove_nothing():
    env = {"COLAB_RELEASE_TAG": "x", "KAGGLE_KEY": "x", "COLAB_TPU_1VM": "1", "TPU_ACCELERATOR_TYPE": "v3-8"}
    found = machine("laptop", env=env)
    assert (found.platform.name, found.tpu) == ("local", None)


def test_a_colab_kernel_is_known_by_its_shell(monkeypatch):
    monkeypatch.delenv("KAGGLE_KERNEL_RUN_TYPE", raising=False)
    monkeypatch.setattr(platforms, "ipython_shell", type("Shell", (), {"__module__": "google.colab._shell"}))
    assert platforms.detect_platform().name == "colab"
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    assert platforms.detect_platform().name == "kaggle"


@pytest.mark.parametrize(
    ("name", "packages", "facts", "backend"),
    [
        ("colab-tpu-xla", {}, {}, "xla"),
        ("kaggle-v5e-8", {}, {}, "xla"),
        ("colab-tpu-torchtpu", {}, {}, "tpu"),
        ("colab-tpu-torchtpu", {"torch_xla": "2.9.0"}, {}, "tpu"),
        ("broken-xla-over-torchtpu", {}, {}, "xla"),
        ("colab-tpu-torchtpu", {}, {"pci": (tpu.PciDevice("0x1ae0", "0x005e"),)}, None),
        ("kaggle-offline", {}, {}, None),
        ("colab-tpu-node", {"torch_xla": "2.1.0"}, {}, None),
        ("colab-t4", {"torch-tpu": "0.2.0"}, {}, None),
        ("laptop", {"torch_xla": "2.9.0"}, {}, None),
    ],
)
def test_choice_between_torch_xla_and_torch_tpu(name, packages, facts, backend):
    assert torch_tpu_backend(machine(name, packages, **facts)) == backend


@pytest.mark.parametrize(
    ("device", "subsystem", "expected", "accelerator_type"),
    [
        ("0x0027", "0x004e", ("v2", 4, 8), "v2-8"),
        ("0x0027", "0x004f", ("v3", 4, 8), "v3-8"),
        ("0x005e", "", ("v4", 4, 4), "v4-8"),
        ("0x0063", "", ("v5e", 4, 4), "v5litepod-4"),
        ("0x0062", "", ("v5p", 4, 4), "v5p-8"),
        ("0x006f", "", ("v6e", 4, 4), "v6e-4"),
        ("0x0076", "", ("7x", 2, 4), "tpu7x-4"),
    ],
)
def test_chips_from_sysfs(tmp_path, device, subsystem, expected, accelerator_type):
    network_card, other_vendor = ("0x1ae0", "0x0042", ""), ("0x8086", device, subsystem)
    for slot, values in enumerate([network_card, other_vendor, *[("0x1ae0", device, subsystem)] * 4]):
        (tmp_path / str(slot)).mkdir()
        for name, value in zip(("vendor", "device", "subsystem_device"), values, strict=True):
            (tmp_path / str(slot) / name).write_text(value + "\n")
    (tmp_path / "unreadable").mkdir()
    found = tpu.identify_tpu(tpu.read_pci(tmp_path))
    assert found == tpu.Tpu(*expected)
    assert found.accelerator_type == accelerator_type


def test_no_sysfs_means_no_chips(tmp_path):
    assert tpu.read_pci(tmp_path / "absent") == ()


def test_holders_are_those_with_a_chip_open(tmp_path):
    for pid, target in {7: "/dev/vfio/3", 12: "/dev/accel0", 30: "/dev/vfio/vfio", 31: "/dev/null"}.items():
        (tmp_path / f"{pid}/fd").mkdir(parents=True)
        (tmp_path / f"{pid}/fd/5").symlink_to(target)
        (tmp_path / f"{pid}/comm").write_text("python3\n")
    (tmp_path / "99").mkdir()  # ended during the scan
    assert tpu.find_holders(tmp_path) == (tpu.Holder(7, "python3"), tpu.Holder(12, "python3"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs procfs")
def test_a_real_holder_of_a_stand_in_node(tmp_path):
    node = tmp_path / "accel0"
    with node.open("w"):
        holders = tpu.find_holders(node=re.compile(re.escape(str(node))))
    assert os.getpid() in [holder.pid for holder in holders]


def test_gpu_rows_among_noise():
    text = "WARNING: bad infoROM\r\nTesla T4, 550.54.15, 7.5, 15360 MiB\r\nGB10, 580.1, [N/A], [N/A]\r\n"
    assert gpu.parse_gpus(ToolOutput("ok", text)) == [
        gpu.Gpu("Tesla T4", "550.54.15", "7.5", 15360),
        gpu.Gpu("GB10", "580.1", None, None),
    ]


def test_the_process_list_is_dropped():
    table = gpu.without_process_list(ToolOutput("ok", "CUDA Version: 12.4\n| Processes:\n| secret.py"))
    assert gpu.parse_driver_cuda(table) == "12.4"
    assert "secret" not in table.text


@pytest.mark.parametrize(
    ("code", "timeout", "expected"),
    [
        ("print('hello')", 60, ToolOutput("ok", "hello\n")),
        ("import os; os.write(2, b'\\xff'); os._exit(9)", 60, ToolOutput("failed", "\ufffd")),
        ("import time; time.sleep(600)", 0.05, ToolOutput("timeout")),
    ],
)
def test_tools_that_answer_fail_or_hang(code, timeout, expected):
    assert run_tool([sys.executable, "-S", "-c", code], timeout) == expected


def test_tools_that_are_missing_or_no_program(tmp_path):
    tool = tmp_path / "nvcc"
    assert run_tool([str(tool)], 60).status == "missing"
    tool.write_bytes(b"\0\1")
    tool.chmod(0o755)
    assert run_tool([str(tool)], 60).status == "failed"


def test_a_container_limit_counts(tmp_path):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text(f"MemTotal: {64 << 20} kB\nMemAvailable: {60 << 20} kB\n")
    assert read_memory(tmp_path) == (64, 60)
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/memory.max").write_text(str(12 << 30))
    (tmp_path / "sys/fs/cgroup/memory.stat").write_text(f"anon {2 << 30}\n")
    assert read_memory(tmp_path) == (12, 10)


def test_versions(tmp_path, monkeypatch):
    (tmp_path / "half_removed-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert installed_version("pytest") == pytest.__version__
    assert installed_version("half-removed") is None
    assert [release(v) for v in ("2.9.0+cpu", "2.10.0a0", "0.1.dev2", "x")] == [
        (2, 9, 0),
        (2, 10, 0),
        (0, 1),
        (),
    ]
