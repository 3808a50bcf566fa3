"""Bundles of every released format, in tests/data. Never regenerate one.

To add a format N, add its entry to STORED_FORMATS, give write_bundle.py a small step that uses what the format adds,
and run `python -m tests.export.write_bundle` with the oldest supported NVRTC.
"""

import os
import shutil

import numpy as np
import pytest

import cudrv
from cudrv.core.plan import TensorMap
from cudrv.export.manifest import WRITTEN_FORMAT
from tests.export.cases import call_case, convert_to_crlf
from tests.export.mock_driver import Call, assert_c_launches_plans
from tests.helpers import ROOT, assert_same_bits, make_dry_run, make_normal_array, run_python
from tools.run_bundle import run_in_c

STORED_FORMATS = {"format_1": 1, "format_2": 2, "format_3": 3}


@pytest.fixture(params=STORED_FORMATS)
def stored_directory(request):
    return ROOT / "tests/data" / request.param


def test_a_stored_bundle_loads(stored_directory):
    bundle = cudrv.load_bundle(stored_directory)
    assert bundle.manifest["format"] == STORED_FORMATS[stored_directory.name]
    assert {name: spec.shape for name, spec in bundle.steps["group_quantize"].items()} == {
        "x": (40, 128),
        "out_rowwise": (256, 128),
        "out_rowwise_scale_inv": (256,),
        "out_sizes": (2,),
        "out_starts": (3,),
    }


@pytest.mark.gpu
def test_a_stored_bundle_runs_without_a_compiler(stored_directory):
    script = f"""
import numpy as np, cudrv
from cudrv.runtime import compiler
compiler.nvrtc = compiler.Program = None
device = cudrv.require_gpu(); device.set_current(); stream = device.create_stream()
host = np.random.default_rng(0).standard_normal((40, 128)).astype(np.float16)
x = cudrv.to_device(host, stream=stream)
out = cudrv.load_bundle({str(stored_directory)!r}).run("group_quantize", x=x, stream=stream)
expected = cudrv.reference.group_quantize(host, [7, 33])
for name in ("rowwise", "rowwise_scale_inv"):
    assert out["out_" + name].numpy(stream=stream).tobytes() == expected.get_buffer(name).tobytes()
assert "libnvrtc" not in open("/proc/self/maps").read()
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("has_crlf", [False, True], ids=["lf", "crlf"])
def test_a_copy_of_a_stored_bundle_loads_and_is_replaceable(stored_directory, tmp_path, has_crlf):
    copy = shutil.copytree(stored_directory, tmp_path / stored_directory.name)
    if has_crlf:
        convert_to_crlf(copy)
    assert cudrv.load_bundle(copy).manifest == cudrv.load_bundle(stored_directory).manifest
    with cudrv.export_bundle(tmp_path, copy.name) as stream:
        call_case(stream, "gqa")
    manifest = cudrv.load_bundle(copy).manifest
    assert manifest["format"] == WRITTEN_FORMAT
    assert set(os.listdir(copy)) == {"manifest.json", *manifest["files"]}


@pytest.mark.parametrize(("token_count", "padded_row_count"), [(0, 0), (1, 128), (7, 256), (300, 512), (4096, 4224)])
def test_the_stored_variable_step_binds_each_count(token_count, padded_row_count):
    bundle, stream = cudrv.load_bundle(ROOT / "tests/data/format_2"), make_dry_run()
    x, sizes = cudrv.empty((token_count, 128), np.float16, stream=stream), cudrv.empty(2, np.int32, stream=stream)
    outputs = bundle.run("quantize_tokens", token_count=token_count, x=x, group_sizes=sizes, stream=stream)
    assert outputs["out_rowwise"].shape == (padded_row_count, 128)
    assert [launch.grid for launch in stream.steps[0][1].launches] == [(4, max(padded_row_count // 128, 1), 1)]


def assert_matches_reference(outputs, x, sizes):
    """With device sizes, the buffers have capacity beyond the last group."""
    expected = cudrv.reference.group_quantize(x, sizes)
    for name in ("rowwise", "rowwise_scale_inv"):
        buffer = expected.get_buffer(name)
        assert_same_bits(outputs[f"out_{name}"][: len(buffer)], buffer, name)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[0, 1], [3, 4], [7, 33], [129, 171], [4095, 1]], ids=str)
def test_the_stored_variable_step_runs(stream, sizes):
    bundle = cudrv.load_bundle(ROOT / "tests/data/format_2")
    inputs = {"x": make_normal_array((sum(sizes), 128), np.float16), "group_sizes": np.array(sizes, np.int32)}
    operands = {name: cudrv.to_device(host, stream=stream) for name, host in inputs.items()}
    outputs = bundle.run("quantize_tokens", token_count=sum(sizes), **operands, stream=stream)
    assert_matches_reference({name: a.numpy(stream=stream) for name, a in outputs.items()}, inputs["x"], sizes)


@pytest.mark.gpu
def test_the_stored_variable_step_runs_in_c():
    directory, sizes = ROOT / "tests/data/format_2", [129, 171]
    specs = cudrv.load_bundle(directory).get_operand_specs("quantize_tokens", sum(sizes))
    operands = {name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
    operands |= {"x": make_normal_array((sum(sizes), 128), np.float16), "group_sizes": np.array(sizes, np.int32)}
    outputs, messages = run_in_c(directory, "quantize_tokens", operands, sum(sizes))
    assert messages == ""
    assert_matches_reference(outputs, operands["x"], sizes)


@pytest.mark.parametrize("token_count", [0, 1, 100])
def test_the_stored_tensor_map_has_its_offset(token_count):
    bundle, stream = cudrv.load_bundle(ROOT / "tests/data/format_3"), make_dry_run()
    x = cudrv.empty((token_count + 40, 128), np.float16, stream=stream)
    bundle.run("quantize_last_rows", token_count=token_count, x=x, stream=stream)
    (launch,) = stream.steps[0][1].launches
    tensor_maps = [value for value in launch.field_values if isinstance(value, TensorMap)]
    assert [value.offset for value in tensor_maps if value.operand == "x"] == [256 * token_count]


@pytest.mark.gpu
def test_the_stored_step_with_an_offset_runs_in_python_and_in_c(stream):
    directory, token_count = ROOT / "tests/data/format_3", 13
    bundle, x = cudrv.load_bundle(directory), make_normal_array((token_count + 40, 128), np.float16)
    device_x = cudrv.to_device(x, stream=stream)
    outputs = bundle.run("quantize_last_rows", token_count=token_count, x=device_x, stream=stream)
    specs = bundle.get_operand_specs("quantize_last_rows", token_count)
    operands = {name: np.zeros(spec.shape, spec.dtype) for name, spec in specs.items()} | {"x": x}
    c_outputs, messages = run_in_c(directory, "quantize_last_rows", operands, token_count)
    assert messages == ""
    expected = cudrv.reference.group_quantize(x[-40:], block="2d").rowwise
    assert_same_bits(outputs["out_rowwise"].numpy(stream=stream), expected)
    assert_same_bits(c_outputs["out_rowwise"], expected)


def test_a_step_of_format_1_can_be_exported_again(tmp_path):
    bundle = cudrv.load_bundle(ROOT / "tests/data/format_1")
    with cudrv.export_bundle(tmp_path, "copy") as stream:
        bundle.run("group_quantize", x=cudrv.empty((40, 128), np.float16, stream=stream), stream=stream)
    ((step, plan),) = stream.steps
    assert [(len(launch.arguments), launch.dependent_launch) for launch in plan.launches] == [(39, True)]
    assert_c_launches_plans(tmp_path / "copy", [Call(step, plan)])
