"""The datasets that can be loaded by name, their download, and the MNIST sample."""

from __future__ import annotations

import hashlib
import os
import urllib.request
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path

import numpy as np

from kit._atomic import atomic_path
from kit.data.arrays import ImageData, Split
from kit.data.names import canonical
from kit.errors import KitError

_KERAS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)

SILENCE_SECONDS = 20.0
_CHUNK_BYTES = 1 << 16

SAMPLE = Path(__file__).parents[1] / "mnist_sample.npz"


@dataclass(frozen=True)
class Remote:
    name: str
    mirrors: tuple[str, ...]
    algorithm: str
    digest: str


@dataclass(frozen=True)
class NamedDataset:
    name: str
    title: str
    class_names: tuple[str, ...]
    training_rows: int
    # MNIST and Fashion-MNIST share file names, sizes and shapes. Their labels tell them apart.
    first_labels: tuple[int, ...]
    files: tuple[Remote, ...]

    def starts_alike(self, data: ImageData) -> bool:
        return tuple(data.y_train[: len(self.first_labels)]) == self.first_labels

    def is_whole(self, data: ImageData) -> bool:
        return self.starts_alike(data) and len(data.x_train) == self.training_rows and len(data.y_test) > 0


def _idx_remotes(mirrors: tuple[str, ...], algorithm: str, *digests: str) -> tuple[Remote, ...]:
    return tuple(
        Remote(name, mirrors, algorithm, digest) for name, digest in zip(_IDX_FILES, digests, strict=True)
    )


MNIST = NamedDataset(
    "mnist",
    "MNIST",
    tuple("0123456789"),
    60_000,
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4),
    _idx_remotes(
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "http://yann.lecun.com/exdb/mnist/"),
        "md5",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
)
FASHION_MNIST = NamedDataset(
    "fashion-mnist",
    "Fashion-MNIST",
    (
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ),
    60_000,
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5),
    _idx_remotes(
        (_KERAS, "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"),
        "sha256",
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
)
CIFAR10 = NamedDataset(
    "cifar10",
    "CIFAR-10",
    ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
    50_000,
    (6, 9, 9, 4, 1, 1, 2, 7, 8, 3),
    (
        Remote(
            "cifar-10-python.tar.gz",
            (_KERAS, "https://www.cs.toronto.edu/~kriz/"),
            "sha256",
            "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
        ),
    ),
)
DATASETS = {canonical(known.name): known for known in (MNIST, FASHION_MNIST, CIFAR10)}


def recognise(data: ImageData) -> NamedDataset | None:
    """Return the known dataset whose first training labels match those of `data`, if there is one."""
    return next((known for known in DATASETS.values() if known.starts_alike(data)), None)


def download(remote: Remote, folder: Path) -> None:
    """Put `remote` into `folder`, from the first mirror that delivers it intact. A failure leaves no file."""
    if os.environ.get("KIT_OFFLINE", "") not in ("", "0"):
        raise KitError("KIT_OFFLINE is set")
    failures = []
    for mirror in remote.mirrors:
        try:
            with atomic_path(folder / remote.name) as partial:
                _fetch(mirror + remote.name, remote, partial)
            return
        except (OSError, HTTPException, KitError) as error:
            failures.append(f"{mirror}{remote.name}: {error}")
    raise KitError("; ".join(failures))


def _fetch(url: str, remote: Remote, target: Path) -> None:
    # This is tqdm's text bar, because its widget bar breaks on some Kaggle images and in saved notebooks. See
    # https://github.com/Kaggle/docker-python/issues/1443 and
    # https://github.com/jupyter-widgets/ipywidgets/issues/3821
    from tqdm import tqdm

    checksum = hashlib.new(remote.algorithm, usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=SILENCE_SECONDS) as response, target.open("wb") as file:
        size = response.length
        with tqdm(desc=remote.name, total=size, unit="B", unit_scale=True) as bar:
            while chunk := response.read(_CHUNK_BYTES):
                checksum.update(chunk)
                bar.update(file.write(chunk))
        if size is not None and file.tell() < size:
            raise KitError(f"cut off after {file.tell():,} of {size:,} bytes")
    if checksum.hexdigest() != remote.digest:
        raise KitError(f"wrong checksum ({checksum.hexdigest()}, not {remote.digest})")


def cut_sample(mnist: ImageData) -> ImageData:
    """Select from the full MNIST the same images as in the `SAMPLE` file, in the same order."""
    random = np.random.default_rng(0)
    x_train, y_train = _balanced_subset((mnist.x_train, mnist.y_train), 500, random, mnist.source)
    x_test, y_test = _balanced_subset((mnist.x_test, mnist.y_test), 100, random, mnist.source)
    source = f"a sample of {mnist.source}"
    return replace(mnist, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, source=source)


def _balanced_subset(split: Split, rounds: int, random: np.random.Generator, source: str) -> Split:
    """Take the first `rounds` images of each digit, in groups of ten that contain every digit once."""
    images, labels = split
    firsts = [np.flatnonzero(labels == digit)[:rounds] for digit in range(10)]
    if min(map(len, firsts)) < rounds:
        raise KitError(
            f"{source} has too few images of each digit to build the sample. Provide the full MNIST dataset."
        )
    rows = random.permuted(np.stack(firsts, axis=1), axis=1).ravel()
    return images[rows], labels[rows]
