"""`kit.explain` recognises each kind of error, and gives no answer for the rest.

reproduced.tsv holds messages that Python and the installed libraries raised on a CPU, with long messages cut
and the paths of packages replaced. errors.tsv holds messages that were not reproduced. They are shortened and
model-written after the wording of the libraries and of public reports, as are its descriptions of symptoms.
The codes in both files are model-labelled.
"""

import io
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError

import pytest

import kit
from kit.cli import main
from kit.errors import KitError
from kit.runtime import explanation
from kit.runtime.hints import Place, load_hints

ROWS = [
    line.split("\t")
    for name in ("errors.tsv", "reproduced.tsv")
    for line in Path(__file__).with_name(name).read_text("utf-8").splitlines()[1:]
]
NPROCS = "ValueError: Unsupported nprocs (8)."
IN_FILES = [
    ("corrupt-checkpoint", "/x/torch/serialization.py", "EOFError"),
    (
        "weights-destroyed",
        "/x/keras/src/backend/common/variables.py",
        "TypeError: 'NoneType' object is not callable",
    ),
    ("accelerator-type", "/x/torch_xla/_internal/tpu.py", "TypeError: expected string or bytes-like object"),
    ("spmd-too-late", "/x/torch_xla/torch_xla.py", "Fatal Python error: Segmentation fault"),
    ("drive-mount", "/x/google/colab/drive.py", "TIMEOUT: <pexpect.popen_spawn.PopenSpawn object at 0x7f>"),
    ("h5py-version", "/x/keras/engine/saving.py", "AttributeError: 'str' object has no attribute 'decode'"),
    (
        "library-argument",
        "/x/site-packages/a/b.py",
        "TypeError: Client() got an unexpected keyword argument 'c'",
    ),
    ("env-setup-script", "/content/pytorch-xla-env-setup.py", "SyntaxError: invalid syntax"),
]


def traceback_text(message, source="main()", file="train.py"):
    return f'Traceback (most recent call last):\n  File "{file}", line 3, in f\n    {source}\n{message}\n'


def wordings(text):
    name, space, rest = text.partition(" ")
    coloured = f"\x1b[0;31m{name}\x1b[0m{space}{rest}"
    escaped = coloured.replace("\x1b", "\\u001b")
    return text, coloured, escaped, coloured.replace("\x1b", ""), text.replace(" ", "\r\n")


def test_known_errors_plain_coloured_and_wrapped(monkeypatch):
    # The code does not depend on the place, and detecting it thousands of times would be slow.
    monkeypatch.setattr(explanation, "find_place", lambda text: Place("local", "cpu"))
    found = [(code, kit.explain(wording).code, wording) for code, text in ROWS for wording in wordings(text)]
    assert [row for row in found if row[0] != row[1]] == []


def test_every_hint_has_an_example():
    assert {hint.code for hints in load_hints() for hint in hints} == {row[0] for row in ROWS + IN_FILES}


@pytest.mark.parametrize(("code", "file", "message"), IN_FILES)
def test_common_messages_count_only_in_their_own_file(code, file, message):
    assert kit.explain(traceback_text(message, file=file)).code == code
    assert not kit.explain(traceback_text(message))


@pytest.mark.parametrize(
    "error",
    [
        "",
        "hello",
        ZeroDivisionError("division by zero"),
        KeyError("HOME"),
        ValueError("loss is nan"),
        KitError("Unsupported nprocs"),
        "ImportError: cv2.so: undefined symbol: png_read",
        "NotFoundError: Graph execution error: could not find registered platform",
        "NotImplementedError: Could not run 'aten::_fft_r2c' with arguments from the 'XLA' backend.",
        "RuntimeError: INTERNAL ASSERT FAILED at torch/csrc/autograd/engine.cpp:90",
        "OSError: [Errno 5] Input/output error: '/dev/ttyUSB0'",
        "OSError: [Errno 98] Address already in use",
        "OSError: libfoo.so.1: cannot open shared object file: No such file or directory",
        "OperationalError: FATAL: too many sessions",
        "psycopg2.errors.OutOfMemory: out of shared memory",
        "AttributeError: 'LinearSVC' object has no attribute 'predict_proba'",
        "AttributeError: module 'numpy' has no attribute '__version__'",
        "ReadTimeout: HTTPConnectionPool(host='localhost', port=11434): Read timed out.",
        "ClientError: 429 RESOURCE_EXHAUSTED. Quota exceeded for allocation requests",
        "ResourceExhausted: 429 Resource has been exhausted (e.g. check quota).",
        "HTTPError: 429 Client Error: Too Many Requests for url: https://example.com",
        "AttributeError: 'NoneType' object has no attribute 'shape'",
        "ImportError: cannot import name 'foo' from 'utils'",
        "kit.errors.KitError: Cannot write the checkpoint: No space left on device. Delete old ones.",
        traceback_text(
            "TypeError: forward() got an unexpected keyword argument 'x'", file="site-packages/a.py"
        ),
        "ImportError: cannot import name 'foo' from 'utils' (/content/project/utils.py)",
        "my notebook hangs when I save to Drive",
        "reshape is slow",
        traceback_text("NameError: name 'xm' is not defined", "xm.get_ordinal()  # Unsupported nprocs"),
        "Traceback (most recent call last)\n      1 # Unsupported nprocs\n----> 2 x\nNameError: x",
    ],
)
def test_an_unknown_error_gets_no_guess(error):
    found = kit.explain(error)
    assert (bool(found), found.cause, found.fix) == (False, "", "")
    assert "does not know" in str(found)


def test_the_last_known_error_of_a_chain_wins():
    error = RuntimeError("training failed")
    error.__cause__ = KeyError("COLAB_TPU_ADDR")
    assert kit.explain(error).code == "colab-tpu-addr"
    handled = "\nDuring handling of the above exception, another exception occurred:\n\n"
    text = traceback_text("KeyError: 'COLAB_TPU_ADDR'") + handled + traceback_text(NPROCS)
    assert kit.explain(text).code == "nprocs"


def test_a_request_to_install_a_package_gives_way_to_the_reason_why_its_import_failed():
    error = ImportError("Please install the `audio` library.")
    error.__cause__ = OSError("libtorchaudio.so: undefined symbol: _ZN3c104cuda9SetDeviceEi")
    assert kit.explain(error).code == "extension-mismatch"


def test_indented_and_ranked_tracebacks():
    for prefix in ("    ", "[rank1]: "):
        text = "".join(prefix + line for line in traceback_text(NPROCS).splitlines(keepends=True))
        assert kit.explain(text).code == "nprocs"


def test_bad_input():
    with pytest.raises(TypeError, match="exception or its text"):
        kit.explain(None)


def test_errors_that_torch_really_raises():
    torch = pytest.importorskip("torch")
    layer, saved = torch.nn.Linear(2, 2), io.BytesIO()
    torch.save(layer, saved)
    for code, mistake in {
        "shuffle-beside-sampler": lambda: torch.utils.data.DataLoader([1], shuffle=True, sampler=[0]),
        "mixed-devices": lambda: torch.ones(2) + torch.ones(2, device="meta"),
        "bf16-to-numpy": lambda: torch.ones(2).bfloat16().numpy(),
        "weights-only": lambda: torch.load(io.BytesIO(saved.getvalue())),
        "corrupt-checkpoint": lambda: torch.load(io.BytesIO(b"<html>Not found</html>")),
        "state-dict-prefix": lambda: layer.load_state_dict({"module.bias": layer.bias}),
        "matmul-shapes": lambda: layer(torch.ones(1, 3)),
        "mixed-dtypes": lambda: layer(torch.ones(1, 2).double()),
        "label-range": lambda: torch.nn.functional.cross_entropy(torch.ones(1, 2), torch.tensor([2])),
        "in-place": lambda: layer.bias.exp().add_(1).sum().backward(),
        "collate-sizes": lambda: torch.utils.data.default_collate([torch.ones(1), torch.ones(2)]),
    }.items():
        with pytest.raises((RuntimeError, TypeError, ValueError, IndexError, UnpicklingError)) as raised:
            mistake()
        assert kit.explain(raised.value).code == code


XLA_MISTAKES = """
import io, kit, torch, torch_xla
import torch_xla.core.xla_model as xm, torch_xla.distributed.xla_multiprocessing as xmp
file = io.BytesIO(); torch.save(torch.ones(1), file); file.seek(0)
for code, mistake in {
    "nprocs": "xmp.spawn(print, nprocs=8)",
    "xrt-world-size": "xm.xrt_world_size()",
    "get-ordinal": "xm.get_ordinal()",
    "backward-before-xla": "[torch.ones(1, requires_grad=True, device=d).backward() for d in ('cpu', 'xla')]",
    "runtime-initialised": "xmp.spawn(print)",
    "mixed-devices": "torch.cat([torch.ones(1), torch.ones(1, device='xla')])",
    "device-to-numpy": "torch.ones(1, device='xla').numpy()",
    "map-location": "torch.load(file, map_location=torch_xla.device())",
}.items():
    try:
        eval(mistake)
    except Exception as error:
        assert kit.explain(error).code == code, code
    else:
        raise AssertionError(f"{mistake} raised nothing")
"""


@pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla")
def test_errors_that_torch_xla_really_raises():
    done = subprocess.run([sys.executable, "-c", XLA_MISTAKES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_the_command_reads_any_log(tmp_path, capsys, encoding):
    (tmp_path / "log").write_text(traceback_text(NPROCS, file="café.py"), encoding=encoding)
    assert main(["explain", str(tmp_path / "log")]) == 0
    assert "Drop `nprocs`" in capsys.readouterr().out


def test_the_command_reads_a_notebook(tmp_path):
    output = {"output_type": "error", "ename": "KeyError", "evalue": "'COLAB_TPU_ADDR'", "traceback": []}
    notebook = tmp_path / "failed.ipynb"
    notebook.write_text(json.dumps({"cells": [{}, {"outputs": [output]}]}))
    assert main(["explain", str(notebook)]) == 0
    notebook.write_text("[]")
    assert main(["explain", str(notebook)]) == 2


def test_the_command_reads_what_a_notebook_s_shell_command_printed(tmp_path, capsys):
    output = {"output_type": "stream", "name": "stdout", "text": traceback_text(NPROCS).splitlines(True)}
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [{"outputs": [output]}, {"outputs": []}]}))
    assert main(["explain", str(tmp_path / "a.ipynb")]) == 0
    assert "Drop `nprocs`" in capsys.readouterr().out


def test_the_code_of_a_piped_notebook_is_not_taken_for_an_error(monkeypatch):
    cell = {"source": [f"# {NPROCS}"], "outputs": [{"output_type": "stream", "text": "Done."}]}
    notebook = json.dumps({"cells": [cell], "nbformat": 4})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(notebook.encode())))
    assert main(["explain"]) == 1


@pytest.mark.parametrize(("text", "status"), [(NPROCS, 0), ("ZeroDivisionError: no", 1), (" \n", 2)])
def test_the_command_reads_standard_input(monkeypatch, text, status):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert main(["explain"]) == status
