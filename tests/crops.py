"""The reference for both frameworks' `crop_and_flip`."""

import itertools

import numpy as np

IMAGES = np.arange(1, 1 + 256 * 5 * 6 * 2, dtype=np.float32).reshape(256, 5, 6, 2)


def moves(results, padding=1):
    """For each NHWC result, the (down, across, mirrored) that makes it of its own image. Fails if none."""
    padded = np.pad(IMAGES, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    found = [None] * len(IMAGES)
    for down, across, step in itertools.product(range(2 * padding + 1), range(2 * padding + 1), (1, -1)):
        expected = padded[:, down : down + 5, across : across + 6][:, :, ::step]
        for row in np.flatnonzero((expected == np.asarray(results)).all((1, 2, 3))):
            found[row] = (down, across, step < 0)
    assert None not in found
    return found
