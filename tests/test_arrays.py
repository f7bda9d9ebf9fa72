"""Arrays that wait on disk."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from onnx_merge.arrays import Store
from onnx_merge.settings import SETTINGS


@settings(max_examples=25, derandomize=True, deadline=None)
@given(array_shapes(max_dims=3), st.lists(st.integers(0, 299)), st.sampled_from([0, 2**20]))
def test_rows_are_those_of_the_array_wherever_it_is_kept(shape, indices, memory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SETTINGS, "memory", memory)
        store = Store()
    arrays = [np.random.default_rng(seed).random((300, *shape)) for seed in range(2)]
    handles = [store.keep(array) for array in arrays]
    for array, handle in zip(arrays, handles):
        np.testing.assert_array_equal(handle.rows(np.array(indices, int)), array[indices], strict=True)
