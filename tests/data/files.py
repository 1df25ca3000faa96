"""Small data sets, written as the originals are."""

import gzip

import numpy as np

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (12, 28, 28), dtype=np.uint8)
MNIST_LABELS = np.array([5, 0, 4, 1, 9, 2, 1, 3, 1, 4, 3, 5], np.uint8)
FASHION_LABELS = np.array([9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9], np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def idx_contents(labels=MNIST_LABELS):
    return {
        "train-images-idx3-ubyte": idx(IMAGES),
        "train-labels-idx1-ubyte": idx(labels),
        "t10k-images-idx3-ubyte": idx(IMAGES[:3]),
        "t10k-labels-idx1-ubyte": idx(labels[:3]),
    }


def write_idx(folder, labels=MNIST_LABELS, rename=str, pack=bytes):
    for name, content in idx_contents(labels).items():
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(content))
    return folder


def gzipped_idx():
    return {f"{name}.gz": gzip.compress(content) for name, content in idx_contents().items()}


def assert_is_the_small_set(data, labels=MNIST_LABELS):
    np.testing.assert_array_equal(data.x_train, IMAGES[..., None], strict=True)
    np.testing.assert_array_equal(data.x_test, IMAGES[:3, ..., None], strict=True)
    np.testing.assert_array_equal(data.y_train, labels.astype(np.int64), strict=True)
    np.testing.assert_array_equal(data.y_test, labels[:3])
    assert data.x_train.flags.writeable
