"""The GEMMs and the expert layer, exported from the command line. The C code runs on mock_driver.c."""

import pytest

import cudrv
from cudrv.export.command import call_ops
from tests.export.mock_driver import Call, assert_c_launches_plans
from tests.helpers import make_dry_run

MAX_TOKEN_COUNT = 300
WEIGHTS = """group_quantize x=bfloat16:4x256x128 block=2d columnwise=true
    group_quantize x=bfloat16:4x128x128 block=2d columnwise=true"""
INPUTS = "x=bfloat16:{T}x128 expert_ids=int32:{T}x2 routing_weights=float32:{T}x2 gate_up=@1 down=@2"
COMMANDS = {
    "inference": f"moe_forward {INPUTS} activation.name=geglu activation.limit=7 expert_offset=4",
    "training": f"""moe_forward_train {INPUTS}
        moe_backward grad_y=bfloat16:{{T}}x128 saved=@3.1 dtype=float32 accumulate=true
        out.gate_up=float32:4x256x128 out.down=float32:4x128x128""",
    "gemm": """route expert_ids=int32:{T}x2 num_experts=4
        group_quantize x=bfloat16:{T}x128 group_sizes=@3 columnwise=true
        group_gemm a=@4 w=@2 bias=float32:4x128
        group_gemm_dgrad g=@4 w=@2
        group_gemm_wgrad g=@4 a=@4
        combine_rows rows=@5 routing=@3 weights=float32:{T}x2
        combine_rows_backward grad_y=@8 rows=@5 routing=@3""",
}


def call_command(name, token_count, stream):
    call_ops(f"{WEIGHTS} {COMMANDS[name]}".format(T=token_count).split(), stream)
    return stream.steps


@pytest.mark.parametrize("name", COMMANDS)
def test_c_launches_the_plans_of_python_at_each_count(tmp_path, name):
    with cudrv.export_bundle(tmp_path, name, max_token_count=MAX_TOKEN_COUNT) as stream:
        call_command(name, "T", stream)
    calls = [
        Call(step, plan, token_count)
        for token_count in (0, 1, 16, 17, 100, 257, MAX_TOKEN_COUNT)
        for step, plan in call_command(name, token_count, make_dry_run())
    ]
    assert_c_launches_plans(tmp_path / name, calls)


def test_the_members_of_out_are_accumulated_operands():
    step, plan = call_command("training", 10, make_dry_run())[-1]
    assert (step, plan.accumulated) == ("moe_backward", ("out.gate_up", "out.down"))


def test_the_members_of_an_activation_reach_the_op():
    expected = make_dry_run()
    x = cudrv.empty((4, 32), "float16", stream=expected)
    cudrv.group_quantize(x, activation=cudrv.Activation("geglu", limit=7, up_bias=1), stream=expected)
    actual = make_dry_run()
    members = ["activation.name=geglu", "activation.limit=7", "activation.up_bias=1"]
    call_ops(["group_quantize", "x=float16:4x32", *members], actual)
    assert actual.steps[0][1].launches == expected.steps[0][1].launches
