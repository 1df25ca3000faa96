"""kit.setup with the real pip, in a throwaway environment, on tiny wheels that bear the real names."""

import os
import platform
import shutil
import socket
import subprocess
import sys
import sysconfig
import threading
import venv
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import kit
from kit.errors import KitError
from kit.runtime import installer
from tests.runtime.recorded import machine

needs_xla_wheels = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64")
    or not sysconfig.get_config_var("Py_ENABLE_SHARED"),
    reason="torch_xla is planned for Linux on x86-64 with a shared libpython only",
)


def write_wheel(folder, name, version, source="", requires=()):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {requirement}\n" for requirement in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


class Environment:
    """A virtual environment that holds a stand-in torch 2.9.0 and can reach no index."""

    def __init__(self, root, pip_folder):
        venv.create(root / "venv", symlinks=True)
        self.root = root
        self.site = next(root.glob("venv/lib/*/site-packages"))
        self.pip_link = self.site / "pip.pth"
        self.pip_link.write_text(str(pip_folder))
        self.add("torch", "2.9.0")
        self.env = {
            **{name: os.environ[name] for name in ("PJRT_DEVICE", "LD_LIBRARY_PATH") if name in os.environ},
            "PATH": str(root / "venv/bin"),
            "PYTHONPATH": str(Path(kit.__file__).parents[1]),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_CACHE_DIR": "1",
            "KIT_OFFLINE": "1",
        }

    def add(self, name, version):
        with zipfile.ZipFile(write_wheel(self.root / "made", name, version)) as wheel:
            wheel.extractall(self.site)

    def python(self, *arguments, **env):
        command = [self.root / "venv/bin/python", *arguments]
        return subprocess.run(command, env={**self.env, **env}, cwd=self.root, capture_output=True, text=True)

    def setup(self, *arguments, **env):
        return self.python("-m", "kit", "setup", "torch", *arguments, **env)

    @property
    def installed(self):
        return sorted(path.stem for path in self.site.glob("*.dist-info"))


@pytest.fixture(scope="module")
def pip_folder(tmp_path_factory):
    """Python's own pip, unpacked. From its wheel, it would be compiled again on each run."""
    wheels = list(Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled").glob("pip-*.whl"))
    if not wheels:
        pytest.skip("this Python carries no pip")
    folder = tmp_path_factory.mktemp("pip")
    shutil.unpack_archive(wheels[0], folder, "zip")
    return folder


@pytest.fixture
def environment(tmp_path, pip_folder):
    return Environment(tmp_path, pip_folder)


@needs_xla_wheels
def test_the_matching_wheel_comes_from_a_folder_even_without_pip(environment, tmp_path):
    environment.pip_link.unlink()
    wheels = tmp_path / "my wheels; v1"
    for version in ("2.8.0", "2.9.0", "2.10.0"):
        write_wheel(wheels / "nested", "torch_xla", version)
    assert "install torch_xla==2.9.0" in environment.setup("--dry-run").stdout
    assert environment.installed == ["torch-2.9.0"]
    done = environment.setup("--wheels", wheels)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Successfully installed" in done.stdout
    assert environment.installed == ["torch-2.9.0", "torch_xla-2.9.0"]
    assert environment.setup().stdout == "torch: nothing to install\n"


@needs_xla_wheels
def test_an_install_from_an_index_that_replaces_a_loaded_module_asks_for_a_restart(environment, tmp_path):
    environment.add("helper", "1.0")
    write_wheel(tmp_path / "index/torch-xla", "torch_xla", "2.9.0", requires=["helper>=2"])
    write_wheel(tmp_path / "index/helper", "helper", "2.0")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            index = f"http://127.0.0.1:{server.server_port}"
            program = "import helper, kit; assert kit.setup('torch').restart; import torch_xla"
            done = environment.python("-c", program, KIT_OFFLINE="", PIP_INDEX_URL=index)
        finally:
            server.shutdown()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Restart the session" in done.stdout


@needs_xla_wheels
def test_a_dependency_cannot_replace_what_is_kept(environment, tmp_path):
    environment.add("jax", "0.7.2")
    write_wheel(tmp_path / "wheels", "torch_xla", "2.9.0", requires=["jax==0.7.1"])
    write_wheel(tmp_path / "wheels", "jax", "0.7.1")
    done = environment.setup("--wheels", "wheels")
    assert (done.returncode, environment.installed) == (2, ["jax-0.7.2", "torch-2.9.0"])
    assert "Nothing was changed" in done.stderr


@needs_xla_wheels
def test_an_install_that_does_not_import_is_undone(environment, tmp_path):
    source = "raise ImportError('_XLAC.so: undefined symbol: _ZN2at')"
    write_wheel(tmp_path / "wheels", "torch_xla", "2.9.0", source)
    done = environment.setup("--wheels", "wheels")
    assert (done.returncode, environment.installed) == (2, ["torch-2.9.0"])
    assert "built for another release of torch" in done.stderr


@needs_xla_wheels
def test_no_network_changes_nothing(environment):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        done = environment.setup(
            KIT_OFFLINE="", PIP_INDEX_URL=f"http://127.0.0.1:{refusing.getsockname()[1]}"
        )
    assert (done.returncode, environment.installed) == (2, ["torch-2.9.0"])
    assert "cannot reach" in done.stderr
    assert "--wheels" in done.stderr


@pytest.fixture
def pretend(monkeypatch):
    """Let kit.setup see a recorded machine, and keep its variables from outliving the test."""

    def use(found):
        monkeypatch.setattr(os, "environ", dict(found.env))
        monkeypatch.setattr(installer, "probe_machine", lambda: found)

    return use


def test_offline_kaggle_is_told_its_switch(pretend):
    pretend(machine("kaggle-offline"))
    with pytest.raises(KitError, match="Settings → Internet"):
        kit.setup("torch")
    assert os.environ == machine("kaggle-offline").env


def test_an_offline_laptop_goes_on_without_its_stand_in(pretend, capsys):
    pretend(machine("laptop", env={"KIT_OFFLINE": "1"}))
    assert not kit.setup("torch")
    assert capsys.readouterr().out == "torch: nothing to install\n"


def test_variables_are_set_unless_it_is_a_dry_run(pretend):
    pretend(machine("kaggle-v5e-8"))
    kit.setup("torch", dry_run=True)
    assert os.environ == machine("kaggle-v5e-8").env
    kit.setup("torch")
    assert os.environ["PJRT_DEVICE"] == "TPU"
    assert not {"TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID"} & os.environ.keys()


def test_a_wrong_folder_of_wheels(tmp_path):
    with pytest.raises(NotADirectoryError, match="not a folder"):
        kit.setup("torch", wheels=tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="pip download"):
        kit.setup("torch", wheels=tmp_path)
