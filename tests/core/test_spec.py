"""ArraySpec's answers against a plain listing of every element's offset."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cudrv.core.array_spec import ArraySpec, get_vector_size
from cudrv.core.dtypes import F16, F32

axes = st.lists(st.tuples(st.integers(1, 4), st.integers(-24, 24)), min_size=1, max_size=3)


@given(axes)
@settings(max_examples=300)
def test_strides(axes):
    shape, strides = zip(*axes, strict=True)
    spec = ArraySpec(shape, F16, strides)
    offsets = np.tensordot(strides, np.indices(shape), 1)
    assert spec.get_byte_range() == (2 * offsets.min(), 2 * offsets.max() + 2)
    assert spec.is_contiguous == np.array_equal(offsets.ravel(), range(spec.size))
    assert spec.is_vectorizable == (offsets[..., 0] % 8 == 0).all()
    assert spec.overlaps_itself or len(np.unique(offsets)) == spec.size


@given(
    st.integers(1, 40), st.lists(st.tuples(st.sampled_from([F16, F32]), st.integers(-48, 48)), min_size=1, max_size=3)
)
@settings(max_examples=300)
def test_a_pack_is_the_longest_run_that_every_array_can_move_in_aligned_accesses(columns, arrays):
    specs = [ArraySpec((3, columns), dtype, (stride, 1)) for dtype, stride in arrays]

    def fits(count):
        starts_align = all(stride * t.itemsize % min(count * t.itemsize, 16) == 0 for t, stride in arrays)
        return starts_align and columns % count == 0 and count * arrays[0][0].itemsize <= 16

    assert get_vector_size(*specs) == max(filter(fits, (1, 2, 4, 8)))
    assert get_vector_size(*specs, specs[-1]._replace(aligned=False)) == 1
