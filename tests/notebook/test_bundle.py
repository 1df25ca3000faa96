import base64
import functools
import json
import lzma
import random
import re
from pathlib import Path
from unittest import mock

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_output

from kit.checkpoints import status
from kit.cli import main
from kit.errors import KitError
from kit.notebook import first_cell, session
from kit.notebook.bundle import bundled_files, is_bundle_cell
from kit.notebook.files import KAGGLE_LIMIT_BYTES, read_notebook, write_notebook
from kit.notebook.kaggle import find_internet_uses
from tests.notebook.helpers import ROOT, call, notebook_of, python_without_kit, save

MEGABYTE = base64.b64encode(random.Random(0).randbytes(750_000)).decode()
EXECUTE = """\
import nbclient, nbformat
notebook = nbformat.read("out.ipynb", 4)
notebook.cells.append(notebook.cells[1].copy())  # the bundle's cell is safe to repeat
nbclient.execute(notebook, startup_timeout=180)
print(*(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", [])))
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KAGGLE_USERNAME", raising=False)
    save(tmp_path / "in.ipynb", "# Title", first_cell.source(), "print(1)", accelerator="TPU")


@pytest.fixture(autouse=True, scope="module")
def _compress_each_archive_once():
    """Compressing the kit takes a second, and nearly all of these tests compress the same bytes."""
    with mock.patch.object(lzma, "compress", functools.cache(lzma.compress)):
        yield


def bundled(*options, source="in.ipynb", out="out.ipynb"):
    assert main(["bundle", source, "-o", out, *options]) == 0
    notebook = read_notebook(out)
    nbformat.validate(notebook)
    return notebook


def test_a_bundle_runs_where_there_is_no_kit_and_so_do_its_workers(tmp_path):
    python = python_without_kit(tmp_path / "env")
    assert "No module named 'kit'" in call("-c", "import kit", cwd=tmp_path, python=python).stderr
    save(
        tmp_path / "in.ipynb",
        "# Title",
        first_cell.source(),
        "!{__import__('sys').executable} -m kit --version",
        "try:\n    kit.data.load('mnist', sample=True)\nexcept Exception as error:\n    print(error)",
        "from kit.pytorch import launch\n"
        "print('workers:', launch(lambda acc: acc.process_count, processes=2, device='cpu'))",
    )
    bundled()
    assert (tmp_path / "out.ipynb").stat().st_size < KAGGLE_LIMIT_BYTES
    done = call("-c", EXECUTE, cwd=tmp_path, python=python)
    assert done.returncode == 0, done.stderr
    assert "kit 0." in done.stdout
    assert "has no MNIST sample" in done.stdout
    assert "workers: 2" in done.stdout


def test_a_kept_sample_loads_and_the_bundle_wins_over_a_folder_named_kit(tmp_path):
    (tmp_path / "kit").mkdir()
    cell = bundled("--keep-sample").cells[1].source
    (tmp_path / "use.py").write_text(
        f"import kit\n{cell}\nprint(len(kit.data.load('mnist', sample=True).y_test))"
    )
    done = call("use.py", cwd=tmp_path, python=python_without_kit(tmp_path / "env"))
    assert done.stdout == "1000\n", done.stderr


def test_one_collapsed_cell_replaces_the_first_cell_and_bundling_again_changes_nothing():
    notebook = bundled()
    assert [is_bundle_cell(cell.source) for cell in notebook.cells] == [False, True, False]
    assert notebook.cells[1].metadata.cellView == "form"
    assert notebook.cells[1].metadata.jupyter.source_hidden
    assert notebook.metadata.kaggle.accelerator == "tpuV5e8"
    assert bundled(source="out.ipynb", out="again.ipynb") == notebook


@pytest.mark.parametrize(
    ("code", "left_out"),
    [
        ("import kit\nprint('report', kit.data, 'kaggle')", ("kit/kaggle/", "kit/port/")),
        ("kit.port.port_file('a')", ("kit/kaggle/",)),
        ("from kit import data, port", ("kit/kaggle/",)),
        ("!python -m kit port a.py\n!python -m kit kaggle status", ()),
    ],
)
def test_a_bundle_holds_the_code_and_the_toml_files_of_the_parts_that_it_uses(tmp_path, code, left_out):
    save(tmp_path / "in.ipynb", code)
    paths = [path for path in ROOT.glob("kit/**/*") if path.suffix in (".py", ".toml")]
    names = {path.relative_to(ROOT).as_posix() for path in paths}
    assert names - set(bundled_files(bundled())) == {name for name in names if name.startswith(left_out)}


def test_a_checkout_bundles_with_nothing_installed_and_takes_only_the_imported_modules(tmp_path):
    files = {
        "model.py": "import random\nfrom nets.deep import block\nWIDTH = block.WIDTH",
        "nets/__init__.py": "",
        "nets/deep/block.py": "from ..sizes import *",
        "nets/sizes.py": "\ufeffWIDTH = 7",
        "timed.py": "",
        "newer.py": "",
    }
    others = dict.fromkeys(["nets/unused.py", "keys.py", "kaggle.json", "random.py", "written.py"], "")
    for name, code in (files | others).items():
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).write_text(code, "utf-8")
    cells = [
        "import model  # import keys\ntext = '''\nimport keys'''\nprint(model.WIDTH)\nimport kit.port",
        "%%time\nif True:\n    listed = !ls\nimport os, timed as t",
        "from newer import (\n    a,\n)\nsyntax of a later Python",
        "%%writefile written.py\nx = 1",
        "import written",
    ]
    save(tmp_path / "mine/in.ipynb", cells[0].removesuffix("import kit.port"), *cells[1:])
    command = ["-S", "-m", "kit", "bundle", tmp_path / "mine/in.ipynb", "-o", tmp_path / "out.ipynb"]
    done = call(*command, cwd=ROOT)
    assert f"modules of yours: {', '.join(sorted(files))}." in done.stdout, done.stderr
    again = bundled(source="out.ipynb", out="again.ipynb")
    assert {name for name in bundled_files(again) if not name.startswith("kit/")} == set(files)
    (tmp_path / "use.py").write_text(f"{again.cells[0].source}\n{cells[0]}")
    done = call("-S", "use.py", cwd=tmp_path)
    assert (done.stdout, "This bundle leaves out kit.port" in done.stderr) == ("7\n", True)


def test_a_bundle_for_an_accelerator_needs_one_only_in_a_batch_run(monkeypatch):
    monkeypatch.setattr(status, "accelerators", lambda: "")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert "session.begin(accelerator='tpu')" in bundled().cells[1].source
    session.begin("tpu")
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    session.begin(None)
    with pytest.raises(KitError, match="bundled for a TPU"):
        session.begin("tpu")


def test_code_added_to_the_first_cell_survives_in_a_format_without_ids():
    notebook = notebook_of(first_cell.source("https://example.invalid/x") + "\n\nmine = 1", "2", "2")
    notebook.nbformat_minor = 0
    for cell in notebook.cells:
        del cell["id"]
    write_notebook(notebook, "in.ipynb")
    assert [cell.source for cell in bundled().cells[1:]] == ["mine = 1", "2", "2"]


def test_the_released_first_cell_is_replaced_too(tmp_path):
    released = f"{first_cell.TITLE}\ndef get_kit():\n    import sys\n\n\nget_kit()\nimport kit"
    save(tmp_path / "in.ipynb", "# Title", f"{released}\nmine = 1")
    assert [cell.source for cell in bundled().cells[2:]] == ["mine = 1"]


@pytest.mark.parametrize(
    ("options", "variables"),
    [(["--max-steps", "2"], {}), ([], {"KIT_MAX_STEPS": "2"}), (["--set", "epochs=2"], {})],
)
def test_an_option_that_a_released_bundle_cannot_follow_is_refused(capfd, monkeypatch, options, variables):
    notebook = read_notebook(ROOT / "tests/released/stored/bundle.ipynb")
    notebook.cells.append(new_code_cell("kit.display.settings_form(epochs=1)"))
    write_notebook(notebook, "old.ipynb")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["run", "old.ipynb", *options]) == 2
    out, err = capfd.readouterr()
    assert out == ""
    assert "Make the bundle again with `kit bundle`" in err


def test_a_bundle_of_this_kit_follows_the_options_unless_it_is_damaged(tmp_path, capfd):
    loop = "kit.rehearsal.begin()\nfor step in range(settings.steps):\n    kit.rehearsal.count_step()"
    form = "import kit.rehearsal\nsettings = kit.display.settings_form(steps=1)"
    save(tmp_path / "in.ipynb", "# Title", form, loop, "print('last step', step, 'in', kit.__file__)")
    notebook = bundled()
    assert main(["run", "out.ipynb", "--set", "steps=50", "--max-steps", "3"]) == 0
    assert re.search(r"last step 2 in .*kit-[0-9a-f]{12}-", capfd.readouterr().out)
    notebook.cells[1].source = notebook.cells[1].source[:5000]
    write_notebook(notebook, "out.ipynb")
    assert main(["run", "out.ipynb", "--max-steps", "3"]) == 2
    assert "damaged. Make the bundle again" in capfd.readouterr().err


def test_outputs_are_cleared_only_to_fit(capsys):
    notebook = read_notebook("in.ipynb")
    for text, kept in (("small", 1), (MEGABYTE, 0)):
        notebook.cells[2].outputs = [new_output("stream", text=text)]
        write_notebook(notebook, "in.ipynb")
        assert len(bundled().cells[2].outputs) == kept
        assert ("cleared" in capsys.readouterr().out) == (not kept)


def test_a_notebook_that_cannot_fit_writes_nothing(tmp_path, capsys):
    save(tmp_path / "in.ipynb", f"data = '{MEGABYTE}'")
    assert main(["bundle", "in.ipynb", "-o", "new/out.ipynb", "--kaggle"]) == 2
    assert "1 MB" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_kernel_metadata(tmp_path):
    inputs = ["--competition", "digit-recognizer", "--notebook", "me/train", "--model", "a/b/pytorch/c/1"]
    bundled("--kaggle", "--id", "me", *inputs, out="push/My CNN_2.ipynb")
    assert json.loads((tmp_path / "push" / "kernel-metadata.json").read_text()) == {
        "id": "me/my-cnn-2",
        "title": "my cnn 2",
        "code_file": "My CNN_2.ipynb",
        "language": "python",
        "kernel_type": "notebook",
        "is_private": True,
        "enable_gpu": False,
        "enable_tpu": True,
        "enable_internet": False,
        "machine_shape": "TpuV5E8",
        "dataset_sources": [],
        "competition_sources": ["digit-recognizer"],
        "kernel_sources": ["me/train"],
        "model_sources": ["a/b/pytorch/c/1"],
    }


def test_edits_to_kernel_metadata_are_kept_except_an_image_that_hides_the_tpu(tmp_path, capsys):
    file = tmp_path / "kernel-metadata.json"
    bundled("--kaggle", "--accelerator", "gpu")
    assert "replace YOUR_KAGGLE_USERNAME" in capsys.readouterr().out
    first = json.loads(file.read_text())
    assert (first["enable_gpu"], first["machine_shape"]) == (True, "NvidiaTeslaT4")
    file.write_text(json.dumps(first | {"id": "me/mine", "dataset_sources": ["a/b"], "docker_image": "old"}))
    bundled("--kaggle", "--dataset", "c/d", "--internet")
    second = json.loads(file.read_text())
    assert (second["id"], second["dataset_sources"]) == ("me/mine", ["a/b", "c/d"])
    assert (second["enable_tpu"], second["enable_gpu"], second["enable_internet"]) == (True, False, True)
    assert "docker_image" not in second
    assert main(["bundle", "in.ipynb", "-o", "other.ipynb", "--kaggle"]) == 2
    assert "belongs to out.ipynb" in capsys.readouterr().err


def internet_is_on(*options, source="in.ipynb"):
    bundled("--kaggle", *options, source=source)
    return json.loads(Path("kernel-metadata.json").read_text())["enable_internet"]


@pytest.mark.parametrize(
    ("name", "options", "is_on", "said"),
    [
        ("gpu_to_tpu", [], True, "installs a package: if subprocess.call"),
        ("gpu_to_tpu", ["--dataset", "a/mnist"], True, "is on, because the notebook:\n  installs a package"),
        ("gpu_to_tpu", ["--no-internet"], False, "is off, but the notebook seems to need it"),
        ("finetune_text", [], True, "downloads a model: tokenizer ="),
        ("finetune_images", [], True, "downloads a model: network ="),
        ("cnn_keras_tpu", [], True, "downloads a data set"),
        ("cnn_keras_tpu", ["--dataset", "a/mnist"], False, "must hold what this line loads: data = kit"),
        ("kaggle_digits", ["--competition", "digit-recognizer"], False, "The internet is off. "),
        ("finetune_text", ["--competition", "a"], False, "A code competition accepts"),
        ("runtime", [], False, "The internet is off. "),
    ],
)
def test_the_internet_is_on_where_a_notebook_needs_it_and_the_command_says_so(
    capsys, name, options, is_on, said
):
    assert internet_is_on(*options, source=name) is is_on
    assert said in capsys.readouterr().out


def test_an_earlier_choice_of_internet_is_kept_until_an_option_changes_it(capsys):
    assert not internet_is_on()
    assert not internet_is_on(source="gpu_to_tpu")
    assert "add --internet" in capsys.readouterr().out
    assert internet_is_on("--internet")
    assert internet_is_on()
    assert not internet_is_on("--no-internet")


def test_a_bundle_for_upload_by_hand_says_that_it_needs_the_internet(capsys):
    bundled(source="gpu_to_tpu")
    assert "turn the internet on" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "action"),
    [
        ("%pip install peft", "installs a package"),
        ("!pip -q install peft", "installs a package"),
        ("!apt-get install -y ffmpeg", "installs a package"),
        ("models.resnet18(weights=ResNet18_Weights.DEFAULT)", "downloads a model"),
        ("keras.applications.ResNet50(include_top=False)", "downloads a model"),
        ("datasets.MNIST('data', download=True)", "downloads a data set"),
        ("keras.datasets.mnist.load_data()", "downloads a data set"),
        ("!wget example.invalid/a.zip", "downloads a file"),
        ("# !pip install peft", None),
        ("!pip install --no-index --find-links wheels peft", None),
        ("AutoModel.from_pretrained('/kaggle/input/bert')", None),
        ("keras.applications.ResNet50(weights=None)", None),
        ("load_dataset('csv', data_files='a.csv')", None),
    ],
)
def test_downloads_are_told_from_local_files(code, action):
    assert find_internet_uses(["x = 1", f"y = 2\n{code}\nz = 3"]) == ([(action, code)] if action else [])


@pytest.mark.parametrize(
    "url",
    [
        "https://github.com/OWNER/REPO/",
        "git@github.com:OWNER/REPO.git",
        "https://token@github.com/OWNER/REPO",
    ],
)
def test_badges_point_at_the_bundle_in_its_repository(tmp_path, url):
    (tmp_path / ".git").mkdir()
    bundled("--repo", "https://github.com/OLD/REPO")
    title = bundled("--repo", url, "--ref", "v1", source="out.ipynb", out="nb/a (1).ipynb").cells[0].source
    blob = "OWNER/REPO/blob/v1/nb/a%20%281%29.ipynb"
    assert f"(https://colab.research.google.com/github/{blob})" in title
    assert title.endswith(f"(https://kaggle.com/kernels/welcome?src=https://github.com/{blob})\n\n# Title")
    assert "OLD" not in title
    assert "token" not in title


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "./in.ipynb"], "the notebook itself"),
        (["-o", "out"], "ends in .ipynb"),
        (["-o", "out.ipynb", "--repo", "https://example.invalid/a/b"], "GitHub only"),
        (["-o", "out.ipynb", "--kaggle", "--id", "me/No Slug"], "not a Kaggle id"),
        (["-o", "out.ipynb", "--kaggle", "--id", "me/train", "--notebook", "me/train"], "to itself"),
        (["-o", "out.ipynb", "--kaggle", "--model", "a/b"], "takes OWNER/MODEL/FRAMEWORK"),
    ],
)
def test_bad_options_change_nothing(tmp_path, capsys, options, message):
    before = (tmp_path / "in.ipynb").read_bytes()
    assert main(["bundle", "in.ipynb", *options]) == 2
    assert message in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
