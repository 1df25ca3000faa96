import sys
import tracemalloc

import numpy as np
import pytest
import torch

from kit.pytorch.launching import messages

GRID = np.arange(6000.0).reshape(60, 100)
ARRAYS = {
    "plain": GRID,
    "fortran": GRID.T,
    "gaps": GRID[::-2, ::3],
    "read-only": np.broadcast_to(GRID[0], (9, 100)),
    "big-endian": GRID.astype(">i4"),
    "dates": GRID.astype("int64").astype("datetime64[s]"),
    "text": GRID.astype("U7"),
    "records": np.array([(n % 9, n / 2) for n in range(501)], dtype=[("a", "u1"), ("b", "f8")]),
    "objects": GRID.astype(object),
    "masked": np.ma.masked_less(GRID, 9),
    "empty": GRID[:0],
}


def sent(value, folder):
    messages.write(folder / "value", value)
    return messages.read(folder / "value")


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_as_it_was(name, tmp_path):
    array = ARRAYS[name]
    _, copy, again = sent((np.ones(1025, "uint8"), array, array), tmp_path)
    np.testing.assert_array_equal(copy, array, strict=True)
    assert (type(copy), np.isfortran(copy)) == (type(array), np.isfortran(array))
    assert copy is again
    assert copy.flags.writeable
    assert copy.flags.aligned


def test_each_reader_changes_only_its_own_copy(tmp_path):
    for mine in sent((GRID, torch.from_numpy(GRID)), tmp_path):
        mine += 1
        np.testing.assert_array_equal(mine, GRID + 1)
    for theirs in messages.read(tmp_path / "value"):
        np.testing.assert_array_equal(theirs, GRID)


@pytest.mark.parametrize("shape", [lambda x: x, lambda x: x.T, lambda x: x[:, ::2], list])
def test_arrays_are_not_copied_in_memory(shape, tmp_path):
    array = np.ones((400, 10_000))
    value = shape(array)
    tracemalloc.start()
    try:
        sent(lambda: value, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 4


def test_a_variable_may_be_named_like_any_submodule_of_torch(tmp_path):
    names = sorted(
        {word for name in sys.modules if name.startswith("torch.") for word in name.split(".")[1:]}
    )
    names = [name for name in names if name.isidentifier() and name != "torch"]
    assert {"classes", "ops", "backends", "cudnn"} <= set(names)
    cell = {"__name__": "__main__", "torch": torch, **dict.fromkeys(names, 1)}
    body = f"return torch.tensor([{', '.join(names)}]).sum()"
    exec(f"def total(): {body}\nclass Net:\n    def total(self): {body}", cell)
    total, net = sent((cell["total"], cell["Net"]()), tmp_path)
    assert total() == net.total() == len(names)
