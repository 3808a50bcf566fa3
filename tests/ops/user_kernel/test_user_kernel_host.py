"""Users' kernels: compilation, the cache key, argument layout and errors. Needs no GPU."""

import functools

import numpy as np
import pytest

import cudrv
from cudrv.core.dtypes import BF16, F32, U8
from cudrv.core.plan import Pointer
from cudrv.core.plan_tree import PlanTree
from cudrv.runtime import compiler, dispatch, plan_cache, user_source
from tests.helpers import make_dry_run

SOURCE = """
#include "common/ptx.cuh"
struct Inner { short a[3]; float* b; };
struct Outer { bool flag; TensorMap map; int count; Inner inner; };
struct Large { u64 words[700]; };
enum class Mode : u8 { kFirst };
extern "C" __global__ void __launch_bounds__(256) fill(float* out, int count, float value) {
  __shared__ float staged[256];
  staged[threadIdx.x] = value;
  __syncthreads();
  out[threadIdx.x] = staged[count];
}
extern "C" __global__ void take_map(const __grid_constant__ TensorMap map) { wait_grid_dependency(); }
extern "C" __global__ void take_struct(const __grid_constant__ Outer outer) {}
extern "C" __global__ void take_all(const void* __restrict__ a, bool b, i64 c, u64 d,
                                    double e, u16 f, Mode g, Large h) {}
extern "C" __global__ void __cluster_dims__(2, 2, 1) clustered() {}
__global__ void mangled() {}
"""
EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'


@functools.cache
def get_kernel(entry):
    return cudrv.Kernel(SOURCE, entry)


@pytest.fixture
def stream():
    return make_dry_run()


@pytest.fixture
def x(stream):
    return cudrv.empty((256, 256), F32, stream=stream)


def plan_launches(stream, entry, arguments, **options):
    options = {"grid": 1, "block": 32, **options}
    cudrv.launch_kernel(get_kernel(entry), arguments=arguments, **options, stream=stream)
    return stream.steps[-1][1].launches


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDRV_CACHE_DIR", str(tmp_path / "cache"))
    sources, compile_source = [], compiler.compile_source

    def record_source(source, *arguments, **options):
        sources.append(source)
        return compile_source(source, *arguments, **options)

    monkeypatch.setattr(compiler, "compile_source", record_source)
    return sources


def test_the_cache_key_covers_the_source_the_defines_and_the_headers(compilations, monkeypatch):
    cudrv.Kernel(EMPTY_KERNEL, "empty", {"A": 1, "B": 2})
    cudrv.Kernel(EMPTY_KERNEL, "empty", {"B": np.int8(2), "A": True})
    assert len(compilations) == 1
    cudrv.Kernel(EMPTY_KERNEL + " ", "empty", {"A": 1, "B": 2})
    cudrv.Kernel(EMPTY_KERNEL, "empty", {"A": 1.0, "B": 2})
    include_path = user_source.get_include_path()
    assert any(version.startswith("nvidia_cuda_runtime-13.") for version in include_path.versions)
    monkeypatch.setattr(user_source, "get_include_path", lambda: include_path._replace(versions=("upgraded",)))
    cudrv.Kernel(EMPTY_KERNEL, "empty", {"A": 1, "B": 2})
    assert len(compilations) == 4


def test_an_edited_common_header_changes_the_key(tmp_path, monkeypatch):
    header = tmp_path / "common" / "ptx.cuh"
    header.parent.mkdir()
    monkeypatch.setattr(user_source, "KERNEL_DIRECTORY", tmp_path)
    versions = set()
    for text in ("// first", "// second"):
        header.write_text(text)
        versions.add(user_source.get_include_path.__wrapped__().versions)
    assert len(versions) == 2


def test_documented_headers_compile_and_the_working_directory_is_not_searched(compilations, tmp_path, monkeypatch):
    common_names = "ptx", "numeric", "vector", "pipeline", "wgmma", "fp8_encoder"
    headers = [*(f"common/{name}.cuh" for name in common_names), "cuda_bf16.h", "cuda_fp16.h", "cuda_fp8.h"]
    (tmp_path / "common").mkdir()
    for header in [*headers, "local.h"]:
        (tmp_path / header).write_text("#error from the working directory\n")
    monkeypatch.chdir(tmp_path)
    cudrv.Kernel("".join(f'#include "{header}"\n' for header in headers) + EMPTY_KERNEL, "empty")
    with pytest.raises(cudrv.CompileError, match=r'(?s)source file "local.h".*working directory and the C library'):
        cudrv.Kernel(f'#include "local.h"\n{EMPTY_KERNEL}', "empty")
    for header in (f'"{tmp_path}/local.h"', '"../local.h"', "HEADER"):
        with pytest.raises(cudrv.CompileError, match="not a literal, relative path"):
            cudrv.Kernel(f"#include {header}\n{EMPTY_KERNEL}", "empty")


@pytest.mark.parametrize("body", ["undeclared = 1; }", "undeclared = 1;"], ids=["closed", "unclosed"])
def test_a_compile_error_shows_the_log(body):
    with pytest.raises(cudrv.CompileError, match=r'broken.cu\(2\): error: identifier "undeclared"') as error:
        cudrv.Kernel(f'extern "C" __global__ void broken() {{\n{body}', "broken")
    assert "probe" not in str(error.value)


@pytest.mark.parametrize("entry", ["absent", "mangled", "get_lane_index"])
def test_a_missing_entry_point_is_named(entry):
    with pytest.raises(cudrv.CompileError, match=f"entry is '{entry}'.*extern \"C\""):
        get_kernel(entry)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((b"text", "empty"), TypeError, "source is b'text'"),
        ((EMPTY_KERNEL, "a b"), ValueError, "entry is 'a b'"),
        ((EMPTY_KERNEL, "empty", {"A=1": 1}), ValueError, "a key of defines is 'A=1'"),
        ((EMPTY_KERNEL, "empty", {"A": "1\n2"}), TypeError, "one line of text"),
    ],
)
def test_invalid_kernels(arguments, error, message):
    with pytest.raises(error, match=message):
        cudrv.Kernel(*arguments)


def test_python_numbers_take_the_parameter_s_type(stream):
    large = np.zeros((), np.dtype([("words", "u8", 700)], align=True))[()]
    (launch,) = plan_launches(stream, "take_all", [None, True, -1, 2**64 - 1, 1, BF16.type(1), 3, large])
    expected = [np.uint64(0), np.True_, np.int64(-1), np.uint64(2**64 - 1), np.float64(1), BF16.type(1), np.uint8(3)]
    assert [each.tobytes() for each in launch.arguments[:-1]] == [each.tobytes() for each in expected]
    assert launch.arguments[-1].size == 5600
    assert not launch.dependent_launch


def test_a_struct_has_the_c_layout_and_one_operand_per_array(stream, x):
    inner = {"a": [np.int16(1)] * 3, "b": x}
    outer = {"flag": np.True_, "map": cudrv.TensorMap(x, (8, 8)), "count": (np.int32, 5), "inner": inner}
    (launch,) = plan_launches(stream, "take_struct", {"outer": outer}, outputs=[x])
    (struct,) = launch.arguments
    assert (struct.size, [field.offset for field in struct.fields]) == (256, [0, 64, 192, 200, 202, 204, 208])
    assert struct.fields[-1].value == Pointer("outer_map")
    name, plan = stream.steps[0]
    assert (name, list(plan.operands), plan.written) == ("take_struct", ["outer_map"], ("outer_map",))


@pytest.mark.parametrize(
    ("make_arguments", "error", "message"),
    [
        (lambda x: [x, 1], TypeError, "fill takes 3 arguments; arguments has 2"),
        (lambda x: x, TypeError, "it must be a list, a tuple or a dictionary"),
        (lambda x: [x, np.int64(1), 1], TypeError, "argument_1 .* int64, of 8 bytes.*signed integer of 4 bytes"),
        (lambda x: [x, np.float32(1), 1], TypeError, "argument_1 is a scalar of type float32"),
        (lambda x: [x, 1, np.float64(1)], TypeError, "argument_2 .* float64, of 8 bytes.*float of 4 bytes"),
        (lambda x: [x, 1, np.int32(1)], TypeError, "argument_2 is a scalar of type int32"),
        (lambda x: [x, 1.5, 1], TypeError, "argument_1 is 1.5; it must be an integer"),
        (lambda x: [x, 2**31, 1], ValueError, "argument_1 is 2147483648"),
        (lambda x: [0, 1, 1], TypeError, "argument_0 is the number 0.*pointer"),
        (lambda x: [x, x, 1], TypeError, "argument_1 is an array"),
        (lambda x: [np.zeros(3), 1, 1], TypeError, "argument_0 is array"),
        (lambda x: [x, [1], 1], TypeError, "argument_1_0 is 1, which has no width"),
        (lambda x: {"a b": x, "count": 1, "value": 1}, ValueError, "'a b'; it must be a C identifier"),
        (lambda x: {"new": x, "count": 1, "value": 1}, ValueError, "'new', which is reserved"),
        (lambda x: {"stream": x, "count": 1, "value": 1}, ValueError, "'stream', which is reserved"),
    ],
)
def test_invalid_arguments(stream, x, make_arguments, error, message):
    with pytest.raises(error, match=message):
        plan_launches(stream, "fill", make_arguments(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"grid": -1}, ValueError, r"grid\[0\] is -1"),
        ({"grid": (1, 65536)}, ValueError, r"grid\[1\] is 65536"),
        ({"grid": (1, 1, 1, 1)}, ValueError, r"grid is \(1, 1, 1, 1\)"),
        ({"grid": 2.0}, TypeError, "grid has the value 2.0"),
        ({"block": 0}, ValueError, r"block\[0\] is 0"),
        ({"block": (32, 9)}, ValueError, r"block is \(32, 9\); fill allows at most 256 threads"),
        ({"shared_bytes": 226 * 1024 + 1}, ValueError, "shared_bytes is 231425; it must be from 0 to 231424"),
        ({"cluster": 9, "grid": 9}, ValueError, "cluster is 9"),
        ({"cluster": 2, "grid": 3}, ValueError, r"grid is \(3,\).*\(2, 1, 1\)"),
        ({"dependent_launch": True}, ValueError, "never calls wait_grid_dependency"),
        ({"dependent_launch": "no"}, TypeError, "dependent_launch is 'no'"),
        ({"outputs": [object()]}, ValueError, r"outputs\[0\] is not an array of arguments"),
    ],
)
def test_invalid_launch_options(stream, x, options, error, message):
    with pytest.raises(error, match=message):
        plan_launches(stream, "fill", [x, 1, 1], **options)


def test_cluster_dims_constrain_the_launch(stream):
    assert plan_launches(stream, "clustered", [], grid=(2, 4))[0].cluster == 1
    with pytest.raises(ValueError, match=r"grid is \(2,\)"):
        plan_launches(stream, "clustered", [], grid=2)
    with pytest.raises(ValueError, match="cluster is 2; omit it"):
        plan_launches(stream, "clustered", [], grid=(2, 2), cluster=2)


@pytest.mark.parametrize(
    ("make_map", "message"),
    [
        (lambda x: cudrv.TensorMap(x, (257, 4)), r"box\[0\] is 257"),
        (lambda x: cudrv.TensorMap(x, (4,)), "one length for each axis"),
        (lambda x: cudrv.TensorMap(x, (4, 3)), "rows of 12 bytes"),
        (lambda x: cudrv.TensorMap(x, (256, 256)), "262144 bytes"),
        (lambda x: cudrv.TensorMap(x, (4, 4), 16), "swizzle is 16"),
        (lambda x: cudrv.TensorMap(x, (4, 32), 64), "must fit in swizzle=64"),
        (lambda x: cudrv.TensorMap(x[:, 1:], (4, 4)), "16-byte boundary"),
        (lambda x: cudrv.TensorMap(x[:, ::2], (4, 4)), "innermost stride"),
        (lambda x: cudrv.TensorMap(x[::-1], (4, 4)), r"strides \(-256, 1\)"),
        (lambda x: cudrv.TensorMap(x.reshape(-1, 2), (4, 4)), r"strides \(2, 1\)"),
        (lambda x: cudrv.TensorMap(x[:0], (4, 4)), r"shape \(0, 256\)"),
    ],
)
def test_invalid_tensor_maps(stream, x, make_map, message):
    with pytest.raises(ValueError, match=message):
        plan_launches(stream, "take_map", [make_map(x)])


def test_an_empty_grid_launches_nothing_and_a_kernel_that_waits_may_start_early(stream, x):
    assert plan_launches(stream, "take_map", [cudrv.TensorMap(x[:0], (4, 4))], grid=(3, 0)) == ()
    (launch,) = plan_launches(stream, "take_map", [cudrv.TensorMap(x, (4, 4))], dependent_launch=True)
    assert launch.dependent_launch


def test_an_output_must_not_overlap_another_array(stream, x):
    view = x.view(U8)
    outer = [np.True_, cudrv.TensorMap(x, (8, 8)), np.int32(5), [[np.int16(1)] * 3, view]]
    with pytest.raises(ValueError, match="argument_0_3_1 overlaps argument_0_1"):
        plan_launches(stream, "take_struct", [outer], outputs=[view])


def test_new_grids_and_scalars_reuse_one_plan(stream, x, monkeypatch):
    traced_classes, trace_class = [], PlanTree._trace_class

    def bind_plan(planner, _, operands, *options):
        signatures = {name: array.signature for name, array in operands.items()}
        bound_plans.append(plan_cache.get_bound_plan(planner, stream.properties, signatures, options))

    bound_plans = []
    dispatch.clear_plan_cache()
    monkeypatch.setattr("cudrv.ops.user_kernel.api.dispatch_op", bind_plan)
    monkeypatch.setattr(PlanTree, "_trace_class", lambda *each: traced_classes.append(each) or trace_class(*each))
    for count in range(1, 500):
        arguments = [x, np.int32(count), count / 7]
        cudrv.launch_kernel(get_kernel("fill"), grid=count, block=32, arguments=arguments, outputs=[x], stream=None)
        assert count == 1 or bound_plans[-1].numbers == (count, count, np.float32(count / 7).view(np.uint32))
    assert len(traced_classes) == 2


def test_an_export_binds_the_token_count(tmp_path):
    with cudrv.export_bundle(tmp_path, "user", max_token_count=1000) as stream:
        count = stream.token_count
        out = cudrv.empty(count, F32, stream=stream)
        options = {"grid": ((count + 127) // 128,), "block": 128, "outputs": [out], "stream": stream}
        cudrv.launch_kernel(get_kernel("fill"), arguments={"out": out, "count": count, "value": 1}, **options)
        with pytest.raises(TypeError, match="value is the number"):
            cudrv.launch_kernel(get_kernel("fill"), arguments={"out": out, "count": 1, "value": count}, **options)
    assert cudrv.load_bundle(tmp_path / "user").get_operand_specs("fill", 130)["out"].shape == (130,)
