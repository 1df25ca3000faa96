"""The kit outside its checkout: the wheel, git installs, extras, and the first cell that finds them."""

import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from kit._extras import EXTRAS
from kit.notebook import catalog, first_cell
from tests.notebook.helpers import ROOT, call, python_without_kit

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("kit", "notebooks"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        subprocess.run([*git, *step], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    done = call("-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    assert done.returncode == 0, done.stderr
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def python(tmp_path):
    return python_without_kit(tmp_path / "env")


def run_first_cell(python, folder, *, git_url="", before="", then="print(kit.__file__)", **variables):
    cell = first_cell.source(git_url)
    return call("-c", "\n".join([before, cell, cell, then]), cwd=folder, python=python, **variables)


def test_the_wheel_holds_the_sample_the_notebooks_and_nothing_outside_kit(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("kit/**/*.toml")} <= set(names)
    assert {"kit/py.typed", "kit/data/mnist_sample.npz", "kit/data/mnist_sample.txt"} <= set(names)
    notebooks = sorted(name for name in names if name.startswith("kit/notebooks/"))
    assert notebooks == [f"kit/notebooks/{name}.ipynb" for name in catalog.names()]
    assert all(name.startswith(("kit/", "tpu_notebook_kit-")) for name in names)


def test_an_uploaded_wheel_is_installed_and_its_notebooks_run_by_name(python, wheel, tmp_path):
    shutil.copy(wheel, tmp_path)
    (tmp_path / "kit").mkdir()
    done = run_first_cell(python, tmp_path, before="import kit", git_url="file:///the/wheel/comes/first")
    assert done.stdout.startswith(str(tmp_path / "env")), done.stderr
    command = ["run", "cnn_pytorch_xla", "--device", "cpu", "--max-steps", "1"]
    done = call(*command, cwd=tmp_path, python=python.with_name("kit"))
    assert done.returncode == 0, done.stderr
    assert "bundled MNIST sample" in done.stdout
    assert (tmp_path / "reports" / "cnn_pytorch_xla.html").exists()


def test_a_wheel_attached_on_kaggle_is_found(python, wheel, tmp_path):
    attached = tmp_path / "input" / "datasets" / "owner" / "slug"
    attached.mkdir(parents=True)
    shutil.copy(wheel, attached)
    cell = first_cell.source().replace("/kaggle/input", str(tmp_path / "input"))
    done = call("-c", f"{cell}\nprint(kit.__file__)", cwd=tmp_path, python=python)
    assert done.stdout.startswith(str(tmp_path / "env")), done.stderr


def test_a_git_url_is_installed(python, repository, tmp_path):
    then = "print(len(kit.data.load('mnist', sample=True).y_train))"
    done = run_first_cell(python, tmp_path, git_url=f" {repository.as_uri()} ", then=then)
    assert done.stdout == "5000\n", done.stderr


def test_with_no_kit_anywhere_the_first_cell_says_what_to_do(python, tmp_path):
    (tmp_path / "kit").mkdir()
    message = run_first_cell(python, tmp_path).stderr.splitlines()[-1]
    assert "KIT_GIT_URL" in message
    assert "pip wheel" in message
    error = run_first_cell(python, tmp_path, git_url=f'{tmp_path.as_uri()}/"absent').stderr
    assert "ImportError: pip could not install the kit" in error


UPLOAD = """\
import pathlib, sys, types
uploads = [{{"notes.txt": b"text", "kit (1).zip": pathlib.Path({!r}).read_bytes()}}]
sys.modules["google.colab"] = sys.modules["google.colab.files"] = types.SimpleNamespace(upload=uploads.pop)"""


def test_on_colab_the_first_cell_takes_an_uploaded_zip_or_wheel(python, repository, wheel, tmp_path):
    project = tmp_path / "project.zip"
    subprocess.run(["git", "archive", "--prefix=main/", "-o", project, "HEAD"], cwd=repository, check=True)
    for upload in (project, wheel):
        (content := tmp_path / upload.suffix).mkdir()
        # After a restart of the runtime, the upload is still there.
        for before in (UPLOAD.format(str(upload)), ""):
            done = run_first_cell(python, content, before=before)
            assert done.stdout.splitlines()[-1].startswith(str(content / "kit-upload")), done.stderr


def test_a_strangers_kit_is_neither_used_nor_overwritten(python, repository, wheel, tmp_path):
    stranger = tmp_path / "elsewhere" / "kit" / "__init__.py"
    stranger.parent.mkdir(parents=True)
    stranger.write_text("print 'Python 2'")
    shutil.copy(wheel, tmp_path)
    path = {"PYTHONPATH": str(tmp_path / "elsewhere")}
    assert f"Another `kit` is in the way: {stranger}" in run_first_cell(python, tmp_path, **path).stderr

    then = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import kit; print(kit.__file__)'])"
    done = run_first_cell(python, repository / "notebooks", then=then, **path)
    assert done.stdout == f"{repository / 'kit' / '__init__.py'}\n", done.stderr


def test_an_installed_kit_is_used_as_it_is(repository):
    done = run_first_cell(sys.executable, repository / "notebooks", PYTHONPATH=str(ROOT))
    assert done.stdout == f"{ROOT / 'kit' / '__init__.py'}\n", done.stderr


@pytest.mark.parametrize(
    ("lacking", "arguments", "extra"),
    [
        ("torch", ["-c", "import kit.pytorch"], "torch"),
        ("torch", ["-c", "import kit; kit.trainer"], "torch"),
        ("keras", ["-c", "import kit; kit.keras.setup()"], "keras"),
        ("torch", ["-m", "kit", "run", "cnn_pytorch_xla"], "torch"),
        ("keras", ["-m", "kit", "run", "cnn_keras_tpu"], "keras"),
        ("nbclient", ["-m", "kit", "run", "cnn_pytorch_xla"], "run"),
        ("kagglesdk", ["-m", "kit", "kaggle", "status"], "kaggle"),
        ("libcst", ["-c", "import kit.port"], "port"),
        ("libcst", ["-m", "kit", "port", "a.py"], "port"),
    ],
)
def test_a_missing_extra_is_named_in_one_line(tmp_path, lacking, arguments, extra):
    python = python_without_kit(tmp_path / "env", lacking=[lacking])
    done = call(*arguments, cwd=tmp_path, python=python, PYTHONPATH=str(ROOT))
    lines = done.stderr.splitlines()
    assert f"`{extra}` extra" in lines[-1]
    assert arguments[0] == "-c" or (done.returncode, len(lines)) == (2, 1)


@pytest.mark.parametrize("extra", EXTRAS)
def test_the_extras_named_in_messages_are_the_declared_ones(extra):
    assert {Requirement(line).name for line in PROJECT["optional-dependencies"][extra]} == set(EXTRAS[extra])


def test_requirements_admit_every_platforms_versions():
    declared = [
        *PROJECT["dependencies"],
        *(x for name in EXTRAS for x in PROJECT["optional-dependencies"][name]),
    ]
    allowed = {requirement.name: requirement.specifier for requirement in map(Requirement, declared)}
    files = [ROOT / "requirements.txt", *ROOT.glob("tools/platforms/**/*.txt")]
    pins = [line.split("==")[:2] for file in files for line in file.read_text().splitlines() if "==" in line]
    assert ["ipywidgets", "7.7.1"] in pins
    assert [pin for pin in pins if pin[0] in allowed and pin[1] not in allowed[pin[0]]] == []
