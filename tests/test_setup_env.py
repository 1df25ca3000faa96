"""The branches of setup_env.sh, on machines whose python, uv and uname are fakes that log their arguments."""

import shutil
import subprocess

import pytest

from tests.notebook.helpers import ROOT

FAKE_PYTHON = """\
echo "python $*" >>"$LOG"
case $* in
  *"${FAILING:-nothing fails}"*) exit 1 ;;
  --version) echo "Python 3.@MINOR@.0" ;;
  *version_info*) ((@MINOR@ >= 11 && @MINOR@ <= 13)) ;;
  *detect_platform*) echo "${PLATFORM:-local}" ;;
  "-m venv"*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
  "-m pip install --quiet uv") cp "$LOG.uv" "${0%/*}/uv" ;;
esac
"""


class Machine:
    def __init__(self, folder):
        self.bin, self.log, self.checkout = folder / "bin", folder / "log", folder / "my checkout"
        self.bin.mkdir()
        self.checkout.mkdir()
        for name in ("setup_env.sh", "requirements.txt", "pyproject.toml"):
            shutil.copy(ROOT / name, self.checkout)
        for tool in ("bash", "cat", "cksum", "cp", "dirname", "mkdir"):
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.add("uname", 'echo "${SYSTEM:-Linux x86_64}"')
        self.add("../log.uv", 'echo "uv $*" >>"$LOG"; [[ ${FAILING:-} != install* ]]')
        self.add_python("python3", 12)

    def add(self, name, code):
        (self.bin / name).write_text(f"#!/usr/bin/env bash\n{code}")
        (self.bin / name).chmod(0o755)

    def add_python(self, name, minor):
        self.add(name, FAKE_PYTHON.replace("@MINOR@", str(minor)))

    def run(self, *arguments, **variables):
        self.log.write_text("")
        done = subprocess.run(
            [self.checkout / "setup_env.sh", *arguments],
            env={"PATH": str(self.bin), "LOG": str(self.log), **variables},
            capture_output=True,
            text=True,
        )
        self.calls, self.said = self.log.read_text(), done.stdout + done.stderr
        return done.returncode


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_it_installs_once_and_again_when_the_requirements_change(machine):
    assert machine.run() == 0
    assert "-r requirements.txt -e ." in machine.calls
    assert "torch_xla" not in machine.said
    assert machine.run() == 0
    assert "install" not in machine.calls
    assert "-m venv" not in machine.calls
    (machine.checkout / "requirements.txt").write_text("numpy")
    assert machine.run() == 0
    assert "uv pip install" in machine.calls


def test_a_failed_install_stops_the_run_and_is_tried_again(machine):
    assert machine.run("run", FAILING="install -r") == 1
    assert "install failed" in machine.said
    assert "kit run" not in machine.calls
    assert machine.run() == 0
    assert "uv pip install" in machine.calls


@pytest.mark.parametrize("system", ["Darwin arm64", "Linux aarch64"])
def test_without_a_torch_xla_wheel_the_rest_installs(machine, system):
    assert machine.run(SYSTEM=system) == 0
    assert f"torch_xla has no wheel for {system}" in machine.said
    assert "uv pip install" in machine.calls


def test_an_intel_mac_is_told_why_not(machine):
    assert machine.run(SYSTEM="Darwin x86_64") == 1
    assert "Intel Macs" in machine.said


@pytest.mark.parametrize("platform", ["colab", "kaggle"])
def test_a_hosted_platform_keeps_its_packages(machine, platform):
    assert machine.run("run", PLATFORM=platform) == 0
    assert not (machine.checkout / ".venv").exists()
    assert "requirements.txt" not in machine.calls
    for step in ("--constraint", "-m kit setup torch", "-m kit setup keras", "-m kit run"):
        assert step in machine.calls


def test_a_missing_or_unsupported_python_is_named(machine):
    machine.add_python("python3", 9)
    assert machine.run() == 1
    assert "3.13 is needed, and Python 3.9.0 was found" in machine.said
    (machine.bin / "python3").unlink()
    assert machine.run() == 1
    assert "no Python was found" in machine.said
    assert not (machine.checkout / ".venv").exists()


def test_a_supported_python_is_found_beside_an_unsupported_default(machine):
    machine.add_python("python3", 14)
    machine.add_python("python3.11", 11)
    assert machine.run(PYTHON="python3") == 1
    assert machine.run() == 0
    assert "Creating .venv with Python 3.11.0" in machine.said


def test_a_python_without_venv_gets_the_fix(machine):
    assert machine.run(FAILING="-m venv") == 1
    assert "python3-venv" in machine.said


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("", "cnn_pytorch_xla"),
        ("--device xla --cores 2 --full", "cnn_pytorch_xla --device xla --cores 2 --full"),
        ("--full --device cpu mine.ipynb", "--full --device cpu mine.ipynb"),
        ("train.py -- x", "train.py -- x"),
    ],
)
def test_run_passes_its_arguments_on(machine, given, passed):
    assert machine.run("run", *given.split()) == 0
    assert machine.calls.splitlines()[-1] == f"python -m kit run {passed}"


@pytest.mark.parametrize(
    "check", ["ruff check", "ruff format --check", "mypy", "lint_imports", "pytest --nbval "]
)
def test_any_failing_check_fails_the_test_command(machine, check):
    assert machine.run("test", FAILING=check) == 1
    assert check in machine.calls.splitlines()[-1]


def test_an_unknown_command_installs_nothing(machine):
    assert machine.run("tset") == 2
    assert "usage" in machine.said
    assert machine.calls == ""


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck():
    subprocess.run(["shellcheck", "setup_env.sh", ".ci/run"], cwd=ROOT, check=True)
