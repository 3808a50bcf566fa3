"""The manifest and the C header describe exactly the planned launches. The C code runs on mock_driver.c."""

import json

import numpy as np
import pytest

import cudrv
from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import BF16, E4M3, F32
from cudrv.core.plan import Cubin, Fault, Launch, Pointer, StatusWord, Struct, StructField, TensorMap
from cudrv.runtime.dispatch import dispatch_op
from tests.export.cases import CASES, call_case
from tests.export.mock_driver import Call, assert_c_launches_plans
from tests.helpers import make_dry_run
from tools.run_bundle import COMPILERS

# The mock never runs a kernel.
KERNEL = Cubin("_Z6kernel$??/" + "x" * 300, b"not a cubin")


def plan_all_types(builder):
    """Launches with every type of field and of argument, and with no argument."""
    x = builder.get_input("x")
    builder.declare_constant("sizes", (3, -4))
    fields = [
        ("tile_map", 0, TensorMap("x", x, (8, 64), swizzle=128)),
        ("row_map", 128, TensorMap("x", x._replace(shape=(64,), strides=(1,)), (32,), offset=384)),
        ("flags[0]", 256, np.bool_(True)),
        ("flags[1]", 257, np.bool_(False)),
        ("group.count", 260, np.int32(-5)),
        ("group.sizes", 272, Pointer("sizes")),
        ("last_row", 280, Pointer("x", -128)),
        ("status", 288, StatusWord()),
        ("fault", 296, Fault('"x" is over 100%; found {value}')),
        ("mask", 300, np.uint32(2**32 - 1)),
        ("stride", 304, np.int64(-(2**63))),
        ("seed", 312, np.uint64(2**64 - 1)),
        ("epsilon", 320, np.float32(1e-4)),
        ("minimum", 324, np.float32("-inf")),
    ]
    parameters = Struct(384, tuple(StructField(*field) for field in fields))
    scalars = np.int8(-3), np.uint16(9), np.float16(1.5), BF16.type(-2), E4M3.type(3), np.float64(0.1), np.float32(-0.0)
    nan_with_payload = np.uint32(0xFFC01234).view(F32)
    inner = Struct(3, (StructField("*/ #error", 1, np.float16(2)),))
    arguments = *scalars, nan_with_payload, np.complex128(1 - 2j), inner, *(value for _, _, value in fields)
    return [
        Launch(KERNEL, (4, 3, 2), (32, 2), (parameters,), shared_bytes=1024, cluster=2),
        Launch(KERNEL, (4,), (32,), arguments, cluster=4, dependent_launch=False),
        Launch(KERNEL, (1,), (1,), (), dependent_launch=False),
    ]


def export_steps(directory, name):
    """Exports a case, and returns its plans by step name."""
    with cudrv.export_bundle(directory, name) as stream:
        if name == "all_types":
            dispatch_op(plan_all_types, stream, {"x": cudrv.empty((16, 64), BF16, stream=stream)})
        else:
            call_case(stream, name)
    return dict(stream.steps)


@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("name", ["all_types", *CASES])
def test_c_launches_the_bytes_of_the_plan_and_rejects_a_null_operand(tmp_path, name, language):
    steps = export_steps(tmp_path, name)
    calls = [Call(step, plan) for step, plan in steps.items()]
    calls += [Call(step, None, has_null_operand=True) for step in steps]
    assert_c_launches_plans(tmp_path / name, calls, language)


@pytest.mark.parametrize("language", COMPILERS)
def test_a_step_may_have_no_operand(tmp_path, language):
    def plan_nothing(_):
        return [Launch(KERNEL, (1,), (1,), ())]

    with cudrv.export_bundle(tmp_path, "empty") as stream:
        dispatch_op(plan_nothing, stream, {})
    assert_c_launches_plans(tmp_path / "empty", [Call(*stream.steps[0])], language)


@pytest.mark.parametrize("language", COMPILERS)
def test_the_offset_of_a_tensor_map_may_depend_on_the_token_count(tmp_path, language):
    def plan_offset_map(builder):
        x = builder.get_input("x")
        tensor_map = TensorMap("x", ArraySpec.dense((8, 64), BF16), (8, 64), offset=128 * (x.shape[0] - 8))
        return [Launch(KERNEL, (1,), (1,), (tensor_map,))]

    def record_plan(stream, token_count):
        dispatch_op(plan_offset_map, stream, {"x": cudrv.empty((token_count + 8, 64), BF16, stream=stream)})
        return stream.steps[-1]

    with cudrv.export_bundle(tmp_path, "offset", max_token_count=100) as stream:
        record_plan(stream, stream.token_count)
    calls = [Call(*record_plan(make_dry_run(), token_count), token_count) for token_count in (0, 1, 100)]
    assert_c_launches_plans(tmp_path / "offset", calls, language)

    stream = make_dry_run()
    x = cudrv.empty((11, 64), BF16, stream=stream)
    cudrv.load_bundle(tmp_path / "offset").run(calls[0].step, token_count=3, x=x, stream=stream)
    assert stream.steps[0][1].launches[0].arguments[0].offset == 384


def test_the_manifest_has_the_documented_form_and_is_standard_json(tmp_path):
    export_steps(tmp_path, "all_types")
    manifest = json.loads((tmp_path / "all_types/manifest.json").read_bytes(), parse_constant=pytest.fail)
    (argument,) = manifest["steps"][0]["launches"][0]["arguments"]
    assert (manifest["format"], argument["type"], argument["bytes"]) == (3, "struct", 384)
    fields = {field["name"]: (field["offset"], field["value"]) for field in argument["fields"]}
    view = {"shape": [16, 64], "dtype": "bfloat16", "strides": [64, 1], "aligned": True}
    tile_map = {"type": "tensor_map", "operand": "x", "offset": 0, **view, "box": [8, 64], "swizzle": 128}
    assert fields["tile_map"] == (0, tile_map)
    assert fields["row_map"][1]["offset"] == 384
    assert fields["flags[0]"] == (256, {"type": "bool", "value": True})
    assert fields["group.count"] == (260, {"type": "int32", "value": -5})
    assert fields["last_row"] == (280, {"type": "pointer", "operand": "x", "offset": -128})
    assert fields["status"] == (288, {"type": "status_word"})
    assert fields["minimum"] == (324, {"type": "float32", "value": "-inf"})
    second_launch = manifest["steps"][0]["launches"][1]
    assert second_launch["dependent_launch"] is False
    assert second_launch["arguments"][1:3] == [{"type": "uint16", "value": 9}, {"type": "bytes", "value": "003e"}]
