"""Many small states share one allocation, without overlapping."""

import numpy as np

from mlgraph.exec.memory import Slab


def test_arrays_lie_apart_and_aligned():
    types = [("f32", (300_001,)), ("i8", (3,)), ("f64", (0, 2)), ("f64", (1 << 20,)), ("i64", ())] * 5
    slab = Slab(types)
    arrays = [slab.empty(*each) for each in [*types, ("f32", (7,))]]
    for number, array in enumerate(arrays):
        array[...] = number
    assert all((array == number).all() for number, array in enumerate(arrays))
    assert all(array.ctypes.data % 256 == 0 for array in arrays if array.size)
    owners = [id(array.base) for array in arrays]
    assert owners[0] == owners[1] == owners[-2] != owners[3]
    assert np.shares_memory(arrays[0].base, arrays[5])
