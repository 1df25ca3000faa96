import gzip
import os
import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from kit.data import find_attached, load, loading
from kit.data.datasets import catalogue
from kit.errors import KitError
from tests.data.files import (
    FASHION_LABELS,
    IMAGES,
    MNIST_LABELS,
    RANDOM,
    assert_is_the_small_set,
    idx,
    write_idx,
)


def test_the_sample_is_balanced_and_names_no_path():
    data = load("mnist", sample=True)
    assert (data.x_train.shape, data.x_test.shape) == ((5000, 28, 28, 1), (1000, 28, 28, 1))
    assert np.bincount(data.y_train).tolist() == [500] * 10
    assert np.bincount(data.y_test[:100]).tolist() == [10] * 10
    assert (data.source, data.class_names) == ("the bundled MNIST sample", tuple("0123456789"))
    means = np.stack([data.x_train[data.y_train == digit].mean(0) for digit in range(10)])
    nearest = ((data.x_test[:200, None] - means) ** 2).sum((2, 3, 4)).argmin(1)
    assert (nearest == data.y_test[:200]).mean() > 0.7


def test_requests_that_cannot_be_met(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match='Only "mnist"'):
        load("cifar10", sample=True)
    with pytest.raises(FileNotFoundError, match="fashion-mnist"):
        load("minst")
    with pytest.raises(KitError, match="holds no data"):
        load(tmp_path)
    monkeypatch.setenv("KIT_DATA", str(tmp_path / "typo"))
    with pytest.raises(KitError, match=r"(?s)KIT_OFFLINE.*typo, which is not a folder.*internet on.*attach"):
        load("mnist")
    monkeypatch.setattr(loading, "SAMPLE", tmp_path / "absent.npz")
    with pytest.raises(KitError, match=r"(?s)no MNIST sample.*internet on.*attach MNIST"):
        load("mnist", sample=True)


def test_without_its_file_the_same_sample_is_cut_from_the_whole_set(monkeypatch, tmp_path):
    sample = load("mnist", sample=True)
    arrays = {}
    for split in ("train", "test"):
        images, labels = getattr(sample, f"x_{split}"), getattr(sample, f"y_{split}")
        by_digit = labels.argsort(kind="stable")
        arrays[f"x_{split}"] = np.concatenate([images[by_digit], 255 - images[:50]])
        arrays[f"y_{split}"] = np.concatenate([labels[by_digit], labels[:50]])
    np.savez(tmp_path / "mnist.npz", **arrays)
    monkeypatch.setenv("KIT_DATA", str(tmp_path))
    monkeypatch.setattr(loading, "SAMPLE", tmp_path / "absent.npz")
    cut = load("mnist", sample=True)
    assert cut.source.startswith("a sample of MNIST from")
    for name in arrays:
        np.testing.assert_array_equal(getattr(cut, name), getattr(sample, name))

    np.savez(tmp_path / "mnist.npz", **{name: array[:600] for name, array in arrays.items()})
    with pytest.raises(KitError, match="too few images"):
        load("mnist", sample=True)


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        (str, gzip.compress),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        ("{0}/{0}".format, bytes),
        (lambda name: "emnist-digits-" + name.replace("t10k", "test"), bytes),
    ],
)
def test_idx_folders(tmp_path, rename, pack):
    assert_is_the_small_set(load(write_idx(tmp_path, rename=rename, pack=pack)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte", idx(IMAGES)[:-1], "truncated"),
        ("train-images-idx3-ubyte", idx(IMAGES)[:6], "truncated"),
        ("train-images-idx3-ubyte", gzip.compress(idx(IMAGES))[:-20], "truncated"),
        ("train-images-idx3-ubyte", b"<html>Not found</html>", "not an IDX file"),
        ("train-images-idx3-ubyte", b"", "not an IDX file"),
        ("train-images-idx3-ubyte", idx(MNIST_LABELS), "should hold images"),
        ("t10k-labels-idx1-ubyte", idx(IMAGES), "should hold one label"),
        ("t10k-labels-idx1-ubyte", idx(MNIST_LABELS), "has 12 labels"),
    ],
    ids=range(8),
)
def test_a_faulty_idx_file_is_named(tmp_path, name, content, message):
    (write_idx(tmp_path) / name).write_bytes(content)
    with pytest.raises(KitError, match=f"{name} .*{message}"):
        load(tmp_path)


def test_a_missing_idx_file_is_named(tmp_path):
    (write_idx(tmp_path) / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(KitError, match="lacks t10k-labels"):
        load(tmp_path)


@pytest.mark.parametrize("images", [IMAGES, IMAGES[..., None], IMAGES[:, None], IMAGES.astype(float)])
def test_npz(tmp_path, images):
    labels = MNIST_LABELS[:, None]
    np.savez(tmp_path / "a.npz", X_train=images, y_train=labels, X_test=images[:3], y_test=labels[:3])
    assert_is_the_small_set(load(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": IMAGES / 127.5 - 1, "y_train": MNIST_LABELS}, "whole pixel values"),
        ({"x_train": IMAGES, "y_train": MNIST_LABELS - 0.5}, "class numbers"),
        ({"x_train": IMAGES, "y_train": MNIST_LABELS.astype(object)}, "plain arrays"),
        ({"images": IMAGES}, "holds images. Save it with arrays named x_train"),
    ],
)
def test_a_faulty_npz_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(KitError, match=f"a.npz .*{message}"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["val", "valid"])
def test_an_npz_files_validation_arrays_are_used(tmp_path, name):
    validation = {f"X_{name}": IMAGES[:2], f"y_{name}": [3, 11]}
    np.savez(tmp_path / "a.npz", x_train=IMAGES, y_train=np.arange(len(IMAGES)) % 2, **validation)
    data = load(tmp_path / "a.npz", image_size=6).split()
    assert (data.x_val.shape, data.y_val.tolist(), len(data.class_names)) == ((2, 6, 6, 1), [3, 11], 12)
    assert len(data.x_train) + len(data.x_test) == len(IMAGES)


def test_faulty_validation_arrays_are_refused(tmp_path):
    np.savez(
        tmp_path / "a.npz", x_train=IMAGES, y_train=MNIST_LABELS, x_val=IMAGES[:, :2], y_val=MNIST_LABELS
    )
    with pytest.raises(KitError, match="validation images of shape"):
        load(tmp_path / "a.npz")


def test_a_truncated_npz_is_named(tmp_path):
    (tmp_path / "a.npz").write_bytes(loading.SAMPLE.read_bytes()[:5000])
    with pytest.raises(KitError, match=r"a\.npz is truncated"):
        load(tmp_path / "a.npz")


def python_2_batch(pixels, labels):
    """The opcodes of the published batches, whose strings are bytes."""

    def text(content):
        return b"T" + len(content).to_bytes(4, "little") + content

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|") + b"NNNK\0K\0K\0tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array += (
        b"(K\1K" + bytes([len(pixels)]) + b"M\0\x0c\x86" + dtype + b"\x89" + text(pixels.tobytes()) + b"tb"
    )
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(b"labels") + numbers + b"u."


@pytest.fixture
def cifar(tmp_path):
    images = RANDOM.integers(0, 256, (12, 32, 32, 3), dtype=np.uint8)
    folder = tmp_path / "data/cifar10/cifar-10-batches-py"
    folder.mkdir(parents=True)
    for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        planes = images[2 * number : 2 * number + 2].transpose(0, 3, 1, 2).reshape(2, -1)
        batch = {"data": planes, "labels": [number, 9]}
        content = pickle.dumps(batch, number + 1) if number in (1, 2, 3) else python_2_batch(*batch.values())
        (folder / name).write_bytes(content)
    return folder, images


def test_cifar_folder_and_archive(cifar, tmp_path, monkeypatch):
    folder, images = cifar
    with tarfile.open(tmp_path / "c.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    monkeypatch.setenv("KIT_DATA", str(tmp_path / "data"))
    for data in (load(tmp_path / "c.tar.gz"), load("CIFAR-10")):
        np.testing.assert_array_equal(np.concatenate([data.x_train, data.x_test]), images, strict=True)
        assert (data.y_train[:4].tolist(), data.y_test.tolist()) == ([0, 9, 1, 9], [5, 9])
    assert data.class_names[9] == "truck"
    os.truncate(tmp_path / "c.tar.gz", 20_000)
    with pytest.raises(KitError, match=r"c\.tar\.gz is truncated"):
        load(tmp_path / "c.tar.gz")


def test_a_cifar_batch_cannot_run_code(cifar, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (cifar[0] / "data_batch_2").write_bytes(pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(KitError, match=r"data_batch_2 .*mkdir"):
        load(cifar[0])
    assert not (tmp_path / "ran").exists()


def test_own_folder_then_attachments_then_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_DATA", str(tmp_path / "own"))
    write_idx(tmp_path / "cache/kit/mnist", rename="{}.gz".format)
    assert "cache" in load("mnist").source.rpartition(tmp_path.name)[2]
    for folder in ("input/datasets/someone/mnist", "own/MNIST/raw"):
        write_idx(tmp_path / folder)
        assert load("mnist").source == f"MNIST from {tmp_path / folder}"


def test_an_attachment_of_another_name_must_be_the_whole_set(tmp_path, monkeypatch):
    write_idx(tmp_path / "input/fashionmnist", FASHION_LABELS)
    write_idx(tmp_path / "input/mnist-dataset")
    with pytest.raises(KitError, match="not on this machine"):
        load("mnist")
    monkeypatch.setitem(catalogue.DATASETS, "mnist", replace(catalogue.MNIST, training_rows=len(IMAGES)))
    assert_is_the_small_set(load("mnist"))
    assert load("fashion_mnist").class_names[9] == "Ankle boot"


def test_fashion_under_the_name_of_mnist_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("KIT_DATA", str(write_idx(tmp_path / "mnist", FASHION_LABELS).parent))
    with pytest.raises(KitError, match="holds Fashion-MNIST, not MNIST"):
        load("mnist")


@pytest.mark.parametrize("place", ["input", "input/competitions", "input/datasets/someone", "own"])
def test_find_attached(tmp_path, monkeypatch, place):
    monkeypatch.setenv("KIT_DATA", str(tmp_path / "own"))
    assert find_attached("digit-recognizer") is None
    (tmp_path / place / "digit-recognizer").mkdir(parents=True)
    assert find_attached("digit-recognizer") == tmp_path / place / "digit-recognizer"


def test_find_attached_looks_in_the_working_folder_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits.zip").touch()
    assert find_attached("digits").resolve() == tmp_path / "digits.zip"
    (tmp_path / "digits").mkdir()
    assert find_attached("digits").resolve() == tmp_path / "digits"
    assert find_attached("") is None


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, bool])
def test_npz_pixels_from_0_to_1_are_scaled(tmp_path, dtype):
    fractions, masks = (IMAGES / 255).astype(dtype), (IMAGES > 99).astype(dtype)
    np.savez(tmp_path / "a.npz", x_train=fractions, x_test=masks)
    data = load(tmp_path / "a.npz")
    np.testing.assert_array_equal(data.x_train[..., 0], (IMAGES > 0) * 255 if dtype is bool else IMAGES)
    np.testing.assert_array_equal(data.x_test[..., 0], (IMAGES > 99) * 255)


def test_whole_pixels_of_only_0_and_1_are_pointed_out(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES // 128)
    with pytest.raises(KitError, match="multiply them by 255"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.tar.gz", "a.zip", "a.csv.gz", "idx/train-images-idx3-ubyte"])
@pytest.mark.parametrize("content", [b"PK\3\4", b"\x1f\x8b\x08", b"\0\0\x08\3", b""])
def test_no_error_advises_deleting_what_may_be_the_only_copy(tmp_path, name, content):
    write_idx(tmp_path / "idx")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KitError, match=name) as caught:
        load(tmp_path / name.partition("/")[0])
    assert "delete" not in str(caught.value).lower()
