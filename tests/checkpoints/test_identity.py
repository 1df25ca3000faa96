"""What the description of a value notices, and what it does not."""

import ast
import copy
import importlib
import sys
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import kit.pytorch  # noqa: F401  It registers torch's types.
from kit.checkpoints.identity import Data, Identity, hashing, source
from kit.checkpoints.identity.comparing import differences, unknowns
from tests.lifecycle.drivers import run_cell


def describe(value):
    return Identity({}, Path("checkpoints")).describe({"it": Data(value)})


def changes(first, second):
    return [str(each) for each in differences(describe(first), describe(second)) if not each.is_rounding]


SHAPES = [(5000,), (40, 3), (600, 784), (300, 28, 28, 1), (6, 3, 224, 224)]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.sampled_from(SHAPES), st.sampled_from(["uint8", "int64", "float32", "float64"]), st.integers(0, 10**9)
)
def test_one_grey_level_anywhere_is_noticed(shape, dtype, seed):
    scale = 255 if "float" in dtype else 1
    pixels = np.random.default_rng(seed).integers(0, 255, shape)
    other = pixels.copy()
    other.flat[seed % other.size] += 1
    assert changes((pixels / scale).astype(dtype), (other / scale).astype(dtype)) == ["it has other contents"]


@pytest.mark.parametrize("shape", SHAPES)
def test_normalising_with_other_rounding_is_not_a_change(shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    here, there = (x - x.mean()) / x.std(), ((x - x.mean(dtype=float)) / x.std(dtype=float)).astype("float32")
    assert not np.array_equal(here, there)
    assert not changes(here, there)
    assert changes(here, here[::-1])
    assert changes(here, 1.01 * here)


def test_a_large_column_does_not_hide_a_change_in_a_small_one():
    table = np.stack([1.7e9 + np.arange(5000), np.arange(5000) % 2], 1).astype("float32")
    other = table.copy()
    other[77, 1] = 0
    assert changes(table, other)


def test_arrays_are_compared_by_their_values_without_a_copy():
    x = np.random.default_rng(0).random((2000, 20_000), np.float32)
    assert describe(x) == describe(np.asfortranarray(x)) == describe(torch.from_numpy(x))
    tracemalloc.start()
    describe(x), describe(x[:, ::2]), describe(torch.from_numpy(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 5


@pytest.mark.parametrize(
    "make",
    [
        lambda last: [f"text {n}" for n in range(4999)] + [f"text {last}"],
        lambda last: np.array(["a"] * 4999 + [str(last)]),
        lambda last: [{"input_ids": [1, 2, n], "label": 0} for n in [*range(4999), last]],
        lambda last: [(torch.full((2,), float(n)), 0) for n in [*range(99), last]],
        lambda last: pytest.importorskip("sklearn.preprocessing").StandardScaler().fit([[0], [last]]),
        lambda last: dict(enumerate([0] * 4999 + [last])),
        lambda last: torch.tensor([0.0] * 99 + [last], dtype=torch.bfloat16),
        lambda last: pytest.importorskip("pandas").DataFrame(
            {"text": ["a"] * 5000, "y": [0] * 4999 + [last]}
        ),
        lambda last: pytest.importorskip("datasets").Dataset.from_dict({"y": [0] * 4999 + [last]}),
        lambda last: pytest.importorskip("scipy.sparse").csr_matrix(np.diag([1] * 99 + [last])),
    ],
)
def test_the_last_row_of_any_kind_of_data_counts(make):
    assert describe(make(1)) == describe(make(1))
    assert changes(make(1), make(2))


def image_folder(root, shade=0, size=8):
    from torchvision import datasets, transforms

    for number in range(80):
        (root / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade if number == 77 else 9).save(root / f"{number % 2}/{number}.bmp")
    return datasets.ImageFolder(root, transforms.Compose([transforms.Resize(size), transforms.ToTensor()]))


def test_image_files_count_by_their_bytes_wherever_they_are_and_are_not_decoded(tmp_path, monkeypatch):
    pytest.importorskip("torchvision")
    first, moved, edited = (
        image_folder(tmp_path / name, shade) for name, shade in zip("abc", (0, 0, 1), strict=True)
    )
    resized = image_folder(tmp_path / "d", size=16)
    (tmp_path / "b/cache.npy").write_text("new")
    monkeypatch.setattr(Image, "open", mock.Mock(side_effect=AssertionError))
    assert not changes(first, moved)
    assert "it's root has another file 1/77.bmp" in changes(first, edited)
    assert changes(first, resized) == ["it's transform.transforms[0].size was 8 and is now 16"]
    assert not unknowns(describe(first))
    monkeypatch.setattr(hashing, "MOST_FILE_BYTES", 1000)
    assert "only their sizes" in unknowns(describe(first))[0]


def test_a_pretrained_model_counts_by_its_name_or_by_the_files_in_its_folder(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    shape = {"vocab_size": 20, "dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8}
    for name, seed in (("a/model", 0), ("moved/there", 0), ("b/model", 1)):
        torch.manual_seed(seed)
        transformers.AutoModel.from_config(transformers.DistilBertConfig(**shape)).save_pretrained(
            tmp_path / name
        )

    def load(name, rank=2):
        model = transformers.AutoModel.from_pretrained(str(tmp_path / name))
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=["q_lin", "v_lin"]))

    assert not changes(load("a/model"), load("moved/there"))
    assert "another file model.safetensors" in changes(load("a/model"), load("b/model"))[0]
    assert changes(load("a/model"), load("a/model", rank=4))
    configs = [
        transformers.DistilBertConfig(**shape, name_or_path=name) for name in ("one/bert", "another/bert")
    ]
    named = [transformers.DistilBertModel(each) for each in configs]
    assert "was one/bert and is now another/bert" in changes(*named)[0]


def defined(text, name="it"):
    run_cell(text, variables := {"__name__": "__main__", "time": time, "torch": torch})
    return variables[name]


FUNCTION = """
class CFG: lr, unused = 0.1, 1
options, calls, began = {"a": 1, "b": 2}, [], time.time()
def helper(x, power=2): return x**power
other, it = lambda: 1, lambda x: calls.append(began) or helper(x) * CFG.lr * options["a"]
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("0.1, 1", "0.2, 1", True),
        ('"a": 1', '"a": 3', True),
        ("power=2", "power=3", True),
        ("x**power", "x*power", True),
        ("* CFG", "/ CFG", True),
        ("0.1, 1", "0.1, 2", False),
        ('"b": 2', '"b": 3', False),
        ("lambda: 1", "lambda: 2", False),
        (", [],", ", [1, 2],", False),
    ],
)
def test_a_function_counts_with_exactly_the_values_that_it_reads(old, new, counts):
    assert bool(changes(defined(FUNCTION), defined(FUNCTION.replace(old, new)))) == counts


def test_the_digest_of_code_is_the_same_in_every_python_and_every_release():
    """Checkpoints hold such digests. This one was computed with Python 3.11, 3.12 and 3.13."""
    code = '''
def outer(x, *rest, key=None):
    """A docstring."""
    class Inner:
        pass
    with open("") as file, x:
        return [f"{y!r:>{key}.2f} é" for y in rest if y], f"{x}{key:{x}}", lambda: (..., 0, "", -1.5)
'''
    assert source.read_code(ast.parse(code)).digest == "4051e53f1306c3c3"


def test_a_file_that_was_edited_after_its_import_counts_as_the_code_that_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (path := tmp_path / "my_layers.py").write_text("def act(x):\n    return x + 1\n")
    module = importlib.import_module("my_layers")
    monkeypatch.setitem(sys.modules, "my_layers", module)
    before = describe(module.act)
    path.write_text("def act(x):\n    return x + 1000\n")
    assert describe(module.act) == before
    assert differences(before, describe(importlib.reload(module).act))


def test_code_without_source_is_compared_within_one_python_and_says_so():
    first, second = (eval(f"lambda x: x {sign} 1") for sign in "+-")
    assert changes(first, second) == ["it has other code"]
    assert "only within one Python version" in unknowns(describe(first))[0]


def test_what_only_a_newer_kit_or_library_describes_is_no_change():
    layer = torch.nn.Linear(2, 2)
    newer = copy.deepcopy(layer)
    newer.new_option = True
    assert not changes(layer, newer)
    assert changes(layer, torch.nn.Linear(2, 2, bias=False))


def test_a_value_that_cannot_be_read_is_named_and_stops_nothing():
    class Closed:
        def __getitem__(self, index):
            raise OSError

        def __len__(self):
            raise OSError

    assert unknowns(describe([1, Closed()])) == ["it[1] (reading it raised OSError)"]


def test_the_order_of_a_vocabulary_does_not_count_but_each_word_does():
    words = {
        word: number for number, word in enumerate(["cpu", "cuda", "/a/b", "/c/b", *map(str, range(99))])
    }
    assert describe(words) == describe(dict(reversed(words.items())))
    assert changes(["cpu"], ["gpu"])


def test_torchvisions_weights_are_named_as_not_compared():
    model = pytest.importorskip("torchvision").models.squeezenet1_1()
    assert unknowns(describe(model)) == ["it's weights (torchvision does not keep their name)"]


DATASET = """
class it:
    def __init__(self, cfg):
        self.cfg, self.loaded = cfg, {}
    def __getitem__(self, name):
        loaded = self.loaded
        loaded[name] = open(READ + name).read()
"""


@pytest.mark.parametrize(
    ("kind", "read"), [(lambda **k: type("CFG", (), k), "self.cfg.data"), (dict, "self.cfg['data']")]
)
def test_of_a_datasets_config_only_the_paths_that_it_reads_count_by_their_files(tmp_path, kind, read):
    for name in ("data", "out"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a").write_text("1")
    dataset = defined(DATASET.replace("READ", read))(kind(data=f"{tmp_path}/data/", out=f"{tmp_path}/out/"))
    before = describe(dataset)
    dataset["a"]
    (tmp_path / "out/a").write_text("2")
    assert not differences(before, describe(dataset))
    (tmp_path / "data/a").write_text("2")
    assert "has another file a" in str(differences(before, describe(dataset))[0])


def test_a_library_that_was_installed_into_any_folder_is_known_by_its_names(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "RECORD").write_text("theirs.py,,\n")
    for name in ("theirs", "my_own"):
        (tmp_path / f"{name}.py").write_text("def act(x): return x")
    for name, kind in (("theirs", "act"), ("my_own", "a function")):
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
        assert describe(sys.modules[name].act)["it"]["kind"] == kind
