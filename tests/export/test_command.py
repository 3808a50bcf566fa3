"""`cudrv export`, and the arguments of `export_bundle`."""

import pytest

import cudrv
from cudrv import cli
from cudrv.core.dtypes import I32, U8
from cudrv.export.command import call_ops
from cudrv.ops.gguf.spec import WeightLayout
from cudrv.ops.gguf.weight_formats import FORMATS
from tests.export.cases import WEIGHT, call_case, read_tree
from tests.helpers import make_dry_run

ROUTE = ["route", "expert_ids=int32:4x2", "num_experts=2"]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (["softmax"], "'softmax' is not an op"),
        (["repeat_kv", "kv=float16:1x3x2x8", "num_heads=4"], "num_heads is 4"),
        (["repeat_kv", "kv=float16:1x3x2x8"], "num_heads"),
        (["repeat_kv", "kv=half-float:1", "num_heads=3"], "kv is 'half-float:1'; an array is written"),
        (["repeat_kv", "kv=1x3x2x8", "num_heads=3"], "kv is '1x3x2x8'; it must be an array"),
        (["group_quantize", "x=float16:4x16", "dbias=no"], "dbias is 'no'"),
        (["repeat_kv", "kv=bf17:1x3x2x8", "num_heads=3"], "kv has the type 'bf17'"),
        (["linear", "x=bf16:4x256", "weight=bf16:8x256"], "x has the type 'bf16'"),
        (["linear", "x=bfloat16:4x256", "weight=iq2_xs:8x256"], "for a weight one of q4_0, q4_1"),
        (["linear", "x=bfloat16:4x896", "weight=q4_k:8x896"], "multiple of 256 for q4_k"),
        (["group_dequantize", "q=@1"], "@1 is not the result of an earlier op"),
        ([*ROUTE, "group_dequantize", "q=@1.0"], "@1.0 is not the result of an earlier op"),
        (["group_quantize", "x=float16:4x32", "activation.limit=-1"], "limit is -1.0"),
        (["group_quantize", "x=float16:4x32", "activation.clamp=1"], "clamp"),
        (["group_quantize", "x=float16:4x32", "activation=geglu", "activation.limit=1"], "were both given"),
        (["group_quantize", "x=float16:4x16", "--name", "a-b"], "name is 'a-b'"),
        (["group_quantize", "x=float16:4x16", "--multiprocessors", "0"], "multiprocessors is 0"),
        (["group_quantize", "x=float16:4x16", "--max-cluster-size", "0"], "max_cluster_size is 0"),
        (["group_quantize", "x=float16:4x16", "--max-cluster-size", "16"], "max_cluster_size is 16"),
        (["group_quantize", "x=float16:Tx16"], "the export has no max_token_count"),
        (["group_quantize", "x=float16:Tx16", "--max-token-count", "0"], "max_token_count is 0"),
        (["group_quantize", "x=float16:T8x16", "--max-token-count", "9"], "an array is written"),
        (["group_quantize", "x=float16:4xT", "--max-token-count", "32"], "at token_count 1: "),
        (["group_quantize", "x=float16:4x16", "step=a-b"], "the step name is 'a-b'"),
        (["group_quantize", "x=float16:4x16", "step=load"], "both declare the C name group_quantize_load"),
        (["group_quantize", "x=float16:4x16", "step=field_"], "both declare the C name group_quantize_field_"),
        (["group_quantize", "x=float16:4x16", "step=cast", "--name", "static"], "static_cast, which is invalid"),
    ],
)
def test_the_command_names_the_invalid_argument_and_writes_nothing(tmp_path, capsys, tokens, message):
    with pytest.raises(SystemExit, match="1"):
        cli.main(["export", *tokens, "--out", str(tmp_path)])
    assert message in capsys.readouterr().err
    assert not read_tree(tmp_path)


def test_the_command_reads_python_s_booleans_and_prints_the_steps(tmp_path, capsys):
    def export_steps(flag):
        tokens = ["group_quantize", "x=float16:4x16", f"pow2_scales={flag}"]
        assert cli.main(["export", *tokens, *tokens, "--out", str(tmp_path)]) == 0
        return cudrv.load_bundle(tmp_path / "group_quantize").manifest["steps"]

    assert export_steps("False") == export_steps("false") != export_steps("True") == export_steps("true")
    assert capsys.readouterr().out.endswith(": group_quantize, group_quantize_2\n")


def test_the_command_takes_step_names_and_the_token_symbol(tmp_path):
    tokens = ["dequantize_rows", "step=lookup", "rows=int32:8T", "weight=q8_0:16x64", "--max-token-count", "50"]
    assert cli.main(["export", *tokens, "--name", "table", "--out", str(tmp_path)]) == 0
    bundle = cudrv.load_bundle(tmp_path / "table")
    assert list(bundle.steps) == ["pack_weight", "lookup"]
    assert bundle.steps["lookup"]["out"].shape == (400, 64)
    assert bundle.get_operand_specs("lookup", 3)["out"].shape == (24, 64)


@pytest.mark.parametrize("quant", FORMATS)
def test_every_gguf_type_is_a_weight(quant):
    stream = make_dry_run()
    call_ops(["linear", "x=bfloat16:4x256", f"weight={quant.upper()}:24x256"], stream)
    steps = dict(stream.steps)
    assert list(steps) == ["pack_weight", "linear"]
    assert steps["linear"].operands["weight"].shape == WeightLayout(quant, (24, 256)).packed_shape


def test_linear_takes_the_token_symbol_in_a_batch(tmp_path):
    tokens = ["linear", "x=bfloat16:2xTx256", "weight=q4_k:24x256", "residual=bfloat16:2xTx24"]
    assert cli.main(["export", *tokens, "--max-token-count", "4", "--out", str(tmp_path)]) == 0
    assert cudrv.load_bundle(tmp_path / "linear").get_operand_specs("linear", 3)["out"].shape == (2, 3, 24)


def export_named_steps(directory, *names):
    with cudrv.export_bundle(directory, "gqa") as stream:
        for name in names:
            if name:
                stream.name_next_step(name)
            cudrv.repeat_kv(cudrv.empty((1, 1, 1, 64), "float16", stream=stream), 2, stream=stream)
    return list(cudrv.load_bundle(directory / "gqa").steps)


def test_a_default_step_name_avoids_the_given_ones(tmp_path):
    assert export_named_steps(tmp_path, "repeat_kv_2", None, None) == ["repeat_kv_2", "repeat_kv", "repeat_kv_3"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a", "a"], "which an earlier step has"),
        ([None, "repeat_kv"], "which an earlier step has"),
        (["a", "a_operands"], "both declare the C name gqa_a_operands"),
        (["a_kv_BYTES_AT", "a"], "both declare the C name gqa_a_kv_BYTES_AT"),
    ],
)
def test_step_names_must_not_collide(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        export_named_steps(tmp_path, *names)
    assert not read_tree(tmp_path)


def test_a_host_weight_gives_an_export_only_its_type_and_shape(tmp_path):
    for name, blocks in {"host": WEIGHT.blocks, "planned": None}.items():
        with cudrv.export_bundle(tmp_path / name, "weights") as stream:
            planned = cudrv.empty(WEIGHT.blocks.size, U8, stream=stream)
            cudrv.QuantizedWeight.from_blocks(planned if blocks is None else blocks, *WEIGHT.layout, stream=stream)
    assert read_tree(tmp_path / "host") == read_tree(tmp_path / "planned")


@pytest.mark.parametrize("name", ["", "9lives", "_x", "a b", "../x", "x\n", "x*/", "é", "x" * 64, None])
def test_a_name_must_be_a_c_identifier(tmp_path, name):
    with pytest.raises(ValueError, match="C identifier"), cudrv.export_bundle(tmp_path, name):
        pass


def test_an_export_takes_no_data(tmp_path):
    with pytest.raises(TypeError, match="holds no data"), cudrv.export_bundle(tmp_path, "a") as stream:
        cudrv.zeros(4, I32, stream=stream)
    with pytest.raises(ValueError, match="no op was called"), cudrv.export_bundle(tmp_path, "a"):
        pass
    assert not read_tree(tmp_path)


def test_a_step_name_needs_a_step(tmp_path):
    def export_unused_name():
        with cudrv.export_bundle(tmp_path, "gqa") as stream:
            call_case(stream, "gqa")
            stream.name_next_step("last")

    with pytest.raises(ValueError, match="'last' was given, but no op was called after it"):
        export_unused_name()


@pytest.mark.parametrize("max_cluster_size", [1, 2, 8])
def test_max_cluster_size_limits_every_launch(tmp_path, max_cluster_size):
    tokens = ["project_heads", "attn=bfloat16:32x3x128", "weight=q5_0:512x4096"]
    assert cli.main(["export", *tokens, "--max-cluster-size", str(max_cluster_size), "--out", str(tmp_path)]) == 0
    manifest = cudrv.load_bundle(tmp_path / "project_heads").manifest
    largest_cluster = max(launch["cluster"] for step in manifest["steps"] for launch in step["launches"])
    assert manifest["max_cluster_size"] == max_cluster_size
    assert max_cluster_size // 4 < largest_cluster <= max_cluster_size
