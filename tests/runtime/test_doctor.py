import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kit
from kit.cli import main
from kit.runtime import commands, report
from kit.runtime.checks import diagnose
from kit.runtime.machine import Machine, probe_machine
from kit.runtime.report import Report
from kit.runtime.tools import ToolOutput
from kit.runtime.tpu import Holder, PciDevice
from tests.runtime.recorded import NAMES, machine

PROBLEMS = {
    "colab-cpu": {"no-accelerator": "warning"},
    "colab-tpu-node": {"colab-tpu-addr": "warning", "keras-2": "warning"},
    "kaggle-offline": {"no-torch-backend": "error"},
    "broken-torch-upgraded": {"xla-mismatch": "error"},
    "broken-xla-over-torchtpu": {"both-backends": "error"},
    "broken-jax-replaced-libtpu": {"libtpu-mismatch": "error"},
    "broken-p100": {"gpu-too-old": "error"},
}


def said(text, status="ok"):
    return ToolOutput(status, text)


@pytest.mark.parametrize("name", NAMES)
def test_recorded_machines_have_exactly_their_problems(name):
    found = Report(machine(name))
    expected = PROBLEMS.get(name, {})
    assert {f.code: f.level for f in found.findings if f.level != "note"} == expected
    assert found.ok == ("error" not in expected.values())
    assert all(f.cause and f.fix for f in found.findings)
    assert Machine.from_record(json.loads(found.to_json())["machine"]) == machine(name)


# A machine with one planted fault, the finding, and a part of its fix.
FAULTS = [
    (machine("colab-cpu"), "no-accelerator", "Runtime → Change runtime type"),
    (machine("kaggle-t4x2", gpu_query=ToolOutput()), "no-accelerator", "Settings → Accelerator"),
    (machine("colab-t4"), "nothing-kept", "drive.mount"),
    (machine("colab-tpu-xla", holders=(Holder(100, "me"), Holder(42, "python"))), "tpu-held", "!kill 42"),
    (machine("laptop", free_memory_gib=0.4), "low-memory", "ps "),
    (machine("kaggle-v5e-8", memory_gib=12.0), "memory-per-worker", "Accelerator"),
    (machine("laptop", free_disk_gib=0.0), "low-disk", "du "),
    (machine("laptop", oldest_pythons={"torch": "3.12"}), "python-too-old", "install torch"),
    (machine("colab-t4", {"ipywidgets": "8.1.5"}), "ipywidgets", "%pip install ipywidgets==7.7.1"),
    (machine("laptop", {"ipywidgets": "7.5.0"}), "ipywidgets", "pip install 'ipywidgets>=7.7'"),
    (machine("colab-t4", gpu_query=said("", "timeout")), "nvidia-smi", "!nvidia-smi"),
    (machine("colab-t4", gpu_query=said("\0\ufffd,,")), "nvidia-smi", "!nvidia-smi"),
    (machine("colab-t4", gpu_query=said("Failed to initialize NVML", "failed")), "nvidia-smi", "nvidia-smi"),
    (machine("colab-t4", gpu_query=ToolOutput()), "nvidia-smi", "/dev/nvidia"),
    (machine("colab-t4", toolkit_query=said("", "timeout")), "nvcc", "nvcc --version"),
    (machine("colab-t4", toolkit_query=said("release soon")), "nvcc", "nvcc --version"),
    (machine("colab-t4", toolkit_query=ToolOutput()), "nvcc", "/bin/nvcc"),
    (machine("colab-t4", driver_query=said("CUDA Version: 12.4")), "toolkit-newer-than-driver", "sm_75"),
    (machine("colab-t4", toolkit_query=said("release 11.8")), "toolkit-differs-from-torch", "cuda-13.0"),
    (machine("colab-t4", driver_query=said("CUDA Version: 11.4")), "driver-too-old", "whl/cu118"),
    (machine("colab-t4", torch_cuda=None), "torch-without-cuda", "whl/cu126"),
    (machine("colab-t4", env={"CUDA_VISIBLE_DEVICES": ""}), "gpu-hidden", 'pop("CUDA_VISIBLE_DEVICES"'),
    (machine("macbook", {"torch": None}), "torch-missing", "kit setup torch"),
    (
        machine("macbook", {"torchvision": "0.23.0"}),
        "torchvision-mismatch",
        "'torchvision==0.24.*' torch==2.9.0",
    ),
    (machine("laptop", {"torch_xla": "2.8.0"}), "xla-mismatch", "pip install torch_xla==2.9.0"),
    (machine("broken-torch-upgraded"), "xla-mismatch", "torch==2.8.0 'torchvision==0.23.*'"),
    (
        machine("laptop", {"torch": "2.7.0", "torch_xla": "2.7.0"}, python="3.12.1"),
        "xla-python",
        "xla==2.9.0",
    ),
    (machine("colab-tpu-xla", {"libtpu": None}), "libtpu-missing", 'kit.setup("torch")'),
    (machine("colab-tpu-xla", {"libtpu": "0.0.42"}), "libtpu-mismatch", "libtpu==0.0.21.1"),
    (machine("broken-xla-over-torchtpu"), "both-backends", "Disconnect and delete runtime"),
    (machine("colab-tpu-torchtpu", {"torch_xla": "2.9.0"}), "xla-left-over", "uninstall -y torch_xla"),
    (
        machine("colab-tpu-torchtpu", {"torch": "2.15.1", "torch-tpu": "0.2.0"}),
        "torch-tpu-mismatch",
        "torch>=2.11",
    ),
    (machine("colab-tpu-torchtpu", {"libtpu": "0.0.42"}), "torch-tpu-libtpu", "libtpu>=0.0.50"),
    (machine("colab-tpu-torchtpu", glibc="2.28"), "torch-tpu-unsupported", "uninstall"),
    (machine("colab-tpu-torchtpu", python="3.10.9"), "torch-tpu-unsupported", "uninstall"),
    (
        machine("colab-tpu-torchtpu", pci=(PciDevice("0x1ae0", "0x005e"),)),
        "torch-tpu-unsupported",
        "uninstall",
    ),
    (machine("colab-t4", {"jaxlib": "0.6.2"}), "jaxlib-mismatch", "jax==0.11.1"),
    (machine("colab-tpu-xla", {"libtpu": None}), "jax-libtpu-missing", 'kit.setup("keras")'),
    (machine("colab-tpu-xla", {"tensorflow": "2.20.0"}), "tensorflow-seizes-tpu", "install tensorflow-cpu"),
    (machine("colab-tpu-xla", {"tensorflow-tpu": "2.20.0"}), "tensorflow-seizes-tpu", "-y tensorflow-tpu"),
    (machine("colab-t4", {"tensorflow-cpu": "2.18.0"}), "several-tensorflows", "tensorflow==2.21.0"),
    (machine("kaggle-v5e-8", {"numpy": "2.6.0"}), "tensorflow-numpy", "numpy<2.6"),
    (machine("kaggle-v5e-8"), "tensorflow-without-tpu", 'kit.setup("keras")'),
    (machine("colab-t4", {"keras": "2.15.0"}), "keras-2", "keras>=3.12"),
    (machine("colab-t4", {"tensorflow": "2.15.0"}), "tensorflow-too-old", "tensorflow>=2.16"),
    (machine("colab-tpu-xla"), "keras-backend", 'kit.setup("keras")'),
    (machine("colab-cpu", {"tensorflow": None}), "keras-backend-missing", 'kit.setup("keras")'),
    (
        machine("laptop", {"keras": "3.16.0", "torch_xla": "2.9.0"}, {"KERAS_BACKEND": "torch"}),
        "keras-torch-xla",
        "export KERAS_TORCH_DEVICE=cpu",
    ),
    (machine("laptop", env={"XLA_USE_BF16": "1"}), "implicit-bf16", "unset XLA_USE_BF16"),
    (machine("laptop", env={"XRT_TPU_CONFIG": "x"}), "ignored-variable", "unset XRT_TPU_CONFIG"),
    (machine("kaggle-v5e-8", env={"TPU_ACCELERATOR_TYPE": None}), "accelerator-type", '"v5litepod-8"'),
    (machine("kaggle-v5e-8"), "process-addresses", 'kit.setup("torch")'),
    (machine("kaggle-v5e-8", env={"PJRT_DEVICE": "CPU"}), "pjrt-device", "PJRT_DEVICE"),
    (machine("kaggle-v5e-8", env={"PJRT_DEVICE": "CUDA"}), "pjrt-device", "PJRT_DEVICE"),
    (machine("laptop", {"torch_xla": "2.9.0"}, {"PJRT_DEVICE": "TPU"}), "pjrt-device", "unset PJRT_DEVICE"),
    (machine("colab-t4", env={"JAX_PLATFORMS": "cpu"}), "jax-platforms", "JAX_PLATFORMS"),
]


@pytest.mark.parametrize(("broken", "code", "fix"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_each_fault_is_found_with_its_fix(broken, code, fix):
    assert fix in {finding.code: finding.fix for finding in Report(broken).findings}[code]


def test_a_newer_cuda_of_the_same_major_release_runs_on_the_driver():
    older_driver = machine("colab-t4", driver_query=said("CUDA Version: 12.4"), torch_cuda="12.8")
    assert all(finding.level != "error" for finding in diagnose(older_driver))


def test_the_facts_in_words():
    facts = Report(machine("kaggle-v5e-8", holders=(Holder(100, "python"),))).facts
    assert facts["Platform"] == "Kaggle, interactive, sessions end after 9 hours at most"
    assert facts["TPU"] == "v5e, 8 chips, 8 devices; held by this process; torch uses torch_xla"
    assert facts["Not installed"] == "torch-tpu"
    facts = Report(machine("kaggle-t4x2")).facts
    assert (
        facts["GPU"].splitlines()
        == ["Tesla T4, 15 GiB, driver 580.82.07, capability 7.5 (no native bf16)"] * 2
    )
    assert facts["CUDA"] == "driver: 13.0, nvcc: 13.0, torch's build: 13.0"


def test_values_stay_text():
    markup = "<script>\x1b[2J</script>"
    found = Report(machine("colab-t4", env={"COLAB_TPU_ADDR": markup}, toolkit_query=said(markup)))
    assert "<script>" not in found._repr_html_()
    assert "&lt;script&gt;" in found._repr_html_()
    assert "\x1b" not in str(found)


def test_only_checked_variables_are_read(monkeypatch, capsys):
    for name in ("KAGGLE_KEY", "TPU_TOKEN", "COLAB_SECRET"):
        monkeypatch.setenv(name, "hunter2")
    found = kit.doctor()
    assert capsys.readouterr().out == f"{found}\n"
    assert "TPU_SKIP_MDS_QUERY=1" in str(found)
    assert "hunter2" not in found.to_json() + found._repr_html_()


def test_stub_tools_reach_the_findings(tmp_path, monkeypatch):
    stubs = {
        "nvidia-smi": '[ $# = 0 ] && echo "CUDA Version: 12.4" || echo "Tesla T4, 550.54.15, 7.5, 15360 MiB"',
        "nvcc": 'echo "Cuda compilation tools, release 12.5, V12.5.82"',
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "toolkit-newer-than-driver" in [
        finding.code for finding in diagnose(probe_machine(tool_timeout=60))
    ]


def test_the_command_needs_no_package_and_no_socket(tmp_path):
    for name, version in {"torch": "2.13.0", "torch_xla": "2.9.0"}.items():
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        metadata = f"Name: {name}\nVersion: {version}\nAuthor: Ren\xe9\n"
        (tmp_path / f"{name}-{version}.dist-info/METADATA").write_text(metadata, encoding="utf-8")
        (tmp_path / f"{name}.py").write_text("import os; os._exit(99)")
    program = (
        "import os, sys; sys.addaudithook(lambda event, _: event.startswith('socket.') and os._exit(98))\n"
        "from kit.cli import main; sys.exit(main(['doctor', '--json']))"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(kit.__file__).parents[1])])}
    done = subprocess.run([sys.executable, "-S", "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["findings"][0]["code"] == "xla-mismatch"


@pytest.mark.parametrize(
    ("name", "checks", "status"),
    [
        ("laptop", {"torch": 0, "keras": 0}, 0),
        ("laptop", {"keras": 0}, 0),
        ("laptop", {"torch": 0, "keras": 1}, 1),
        ("laptop", {"torch": -11, "keras": 0}, 1),
        ("laptop", {}, 1),
        ("broken-p100", {"torch": 0}, 1),
    ],
)
def test_train_follows_the_report(monkeypatch, capsys, name, checks, status):
    modules = {"kit.pytorch.selfcheck": "torch", "kit.keras.selfcheck": "keras"}
    checked = []

    def check(command):
        assert command[:2] == [sys.executable, "-m"]
        checked.append(modules[command[2]])
        print("Training check")
        return checks[checked[-1]]

    monkeypatch.setattr(report, "probe_machine", lambda: machine(name))
    monkeypatch.setattr(commands, "installed_version", lambda package: "1.0" if package in checks else None)
    monkeypatch.setattr(commands.subprocess, "call", check)
    assert main(["doctor", "--train"]) == status
    out = capsys.readouterr().out
    assert checked == list(checks)
    assert "Platform" in out.partition("Training check")[0]
    assert ("signal 11" in out) == (-11 in checks.values())
    assert ("Neither torch nor Keras is installed" in out) == (not checks)
