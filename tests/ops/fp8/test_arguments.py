"""The arguments that the FP8 ops reject before any launch."""

import dataclasses

import numpy as np
import pytest

import cudrv
from cudrv import reference
from cudrv.core.arithmetic import round_up
from cudrv.core.dtypes import BF16, F16, F32, U8
from cudrv.runtime.plan_cache import RESULT_ALIGNMENT
from tests.helpers import get_pool_bytes, get_used_bytes, make_dry_run, make_normal_array


@pytest.fixture
def dry_run():
    return make_dry_run()


@pytest.fixture
def x(dry_run):
    return cudrv.empty((256, 256), BF16, stream=dry_run)


def test_quantize_names_the_invalid_argument(dry_run, x):
    stream = dry_run

    def zeros(shape, dtype):
        return cudrv.empty(shape, dtype, stream=stream)

    q = cudrv.group_quantize(x, stream=stream)
    routing = cudrv.route(zeros((100, 2), np.int32), 4, stream=stream)
    short = dataclasses.replace(q, rowwise_scale_inv=zeros(3, F32))
    strided = dataclasses.replace(q, rowwise=zeros((256, 512), U8)[:, :256])
    inside_x = dataclasses.replace(q, rowwise=x[:128].view(U8))
    cases = [
        (TypeError, "x is None", {"x": None}),
        (TypeError, "x.dtype is int32", {"x": zeros((4, 16), np.int32)}),
        (ValueError, r"x has strides \(1, 256\)", {"x": x.transpose()}),
        (TypeError, "group_sizes.dtype is float32", {"group_sizes": zeros(2, F32)}),
        (ValueError, r"group_sizes has shape \(2, 2\)", {"group_sizes": zeros((2, 2), np.int32)}),
        (ValueError, r"group_sizes has strides \(2,\)", {"group_sizes": zeros(4, np.int32)[::2]}),
        (ValueError, "noop was given without out", {"noop": zeros(1, F32)}),
        (ValueError, "noop was given with dbias", {"noop": zeros(1, F32), "out": q, "dbias": True}),
        (ValueError, "noop has 2 elements", {"noop": zeros(2, F32), "out": q}),
        (TypeError, "out is a .*DeviceArray", {"out": x}),
        (ValueError, "out.layout.block is 1d; this call needs 2d", {"out": q, "block": "2d"}),
        (ValueError, "out.rowwise_scale_inv has 3 elements; it must have 512", {"out": short}),
        (ValueError, "out.rowwise .* must be contiguous", {"out": strided}),
        (ValueError, "out.rowwise overlaps x", {"out": inside_x}),
        (ValueError, "workspace has 8 bytes; it must have at least 2048", {"dbias": True, "workspace": zeros(8, U8)}),
        (ValueError, "workspace overlaps x", {"dbias": True, "workspace": x}),
        (TypeError, "out.rowwise is None", {"out": dataclasses.replace(q, rowwise=None)}),
        (TypeError, "pow2_scales is 'no'", {"pow2_scales": "no"}),
        (TypeError, "epsilon is None", {"epsilon": None}),
        (ValueError, "alignment is 24", {"alignment": 24}),
        (ValueError, "alignment is 16; .* columnwise", {"alignment": 16, "columnwise": True}),
        (ValueError, "alignment is 16; group_sizes was made with 128", {"alignment": 16, "group_sizes": q.groups}),
        (ValueError, "scale_layout is 'cublas'", {"scale_layout": "cublas"}),
        (TypeError, "gather.dtype is float32", {"gather": zeros(4, F32)}),
        (ValueError, r"gather has shape \(2, 2\)", {"gather": zeros((2, 2), np.int32)}),
        (ValueError, "gather was given with a Routing", {"gather": routing.source_rows, "group_sizes": routing}),
        (ValueError, "a row for each token of the routing", {"group_sizes": routing}),
        (ValueError, "activation is 'gelu'", {"activation": "gelu"}),
        (ValueError, "grad must be given with 'swiglu_backward'", {"activation": "swiglu_backward"}),
        (ValueError, r"grad has shape .* must be \(256, 128\)", {"activation": "swiglu_backward", "grad": x}),
        (ValueError, "block is '2d'; an activation", {"activation": "swiglu", "block": "2d"}),
        (ValueError, r"\[rows, 2K\]", {"activation": "swiglu", "x": x[:, :48]}),
        (ValueError, "row_weights was given without an activation", {"row_weights": zeros(256, F32)}),
        (TypeError, "row_weights.dtype is int32", {"activation": "swiglu", "row_weights": zeros(256, np.int32)}),
        (ValueError, r"row_weights has shape \(9,\)", {"activation": "swiglu", "row_weights": zeros(9, F32)}),
    ]
    for error, message, arguments in cases:
        with pytest.raises(error, match=message):
            cudrv.group_quantize(**({"x": x, "stream": stream} | arguments))


def test_dequantize_names_the_invalid_argument(dry_run, x):
    stream = dry_run
    q = cudrv.group_quantize(x, stream=stream)
    cases = [
        (TypeError, "q is a cudrv.ops.fp8.reference", {"q": reference.group_quantize(make_normal_array((4, 16)))}),
        (ValueError, "direction is 'columnwise'; q holds 'rowwise'", {"direction": "columnwise"}),
        (TypeError, "dtype is float64", {"dtype": np.float64}),
        (TypeError, "out.dtype is bfloat16", {"out": x, "dtype": F16}),
        (ValueError, r"out has shape \(255, 256\)", {"out": x[1:]}),
        (ValueError, "innermost stride must be 1", {"out": x.transpose()}),
        (ValueError, "out overlaps q.rowwise", {"q": dataclasses.replace(q, rowwise=x[:128].view(U8)), "out": x}),
    ]
    for error, message, arguments in cases:
        with pytest.raises(error, match=message):
            cudrv.group_dequantize(**({"q": q, "stream": stream} | arguments))


@pytest.mark.gpu
def test_an_invalid_array_or_stream_is_named(stream, x):
    real = cudrv.zeros((4, 16), BF16, stream=stream)
    cases = [
        (TypeError, "x is a ndarray that is not on a GPU", {"x": make_normal_array((4, 16))}),
        (TypeError, "x belongs to an export", {"x": x}),
        (TypeError, "noop is a float", {"noop": 1.0, "out": cudrv.group_quantize(real, stream=stream)}),
        (TypeError, "stream is None", {"stream": None}),
        (ValueError, r"block is \['1d'\]", {"block": ["1d"]}),
    ]
    for error, message, arguments in cases:
        with pytest.raises(error, match=message):
            cudrv.group_quantize(**({"x": real, "stream": stream} | arguments))


@pytest.mark.gpu
def test_a_buffer_in_the_gaps_of_a_strided_input_is_no_overlap(stream):
    host = make_normal_array((128, 256))
    whole = cudrv.to_device(host, stream=stream)
    q = cudrv.GroupQuantized.empty(cudrv.group_quantize_layout((128, 128), block="2d"), stream=stream)
    q = dataclasses.replace(q, rowwise_scale_inv=whole[5, 128:136].view(F32))
    cudrv.group_quantize(whole[:, :128], block="2d", out=q, stream=stream)
    assert q.numpy(stream=stream).same_bits(reference.group_quantize(host[:, :128], block="2d"))


@pytest.mark.gpu
def test_a_call_allocates_no_memory_beyond_its_outputs(stream):
    x, sizes = cudrv.zeros((4096, 1024), BF16, stream=stream), cudrv.zeros(64, np.int32, stream=stream)
    bytes_before = get_used_bytes(stream)
    q = cudrv.group_quantize(x, sizes, columnwise=True, stream=stream)
    allocated_bytes = get_pool_bytes(stream, "USED_MEM_CURRENT") - bytes_before
    assert allocated_bytes <= sum(round_up(spec.nbytes, RESULT_ALIGNMENT) for spec in q.layout.buffers.values())
