"""The exported expert layer, from C and from a loaded bundle."""

import pytest

import cudrv
from cudrv.core.dtypes import F32, I32
from tests.export.mock_driver import Call, assert_c_launches_plans
from tests.export.test_run import run_steps
from tests.export.test_token_counts import export_steps, list_class_ends, record_steps
from tests.helpers import GuardedAllocator, make_dry_run, make_normal_array
from tests.ops.gemm.helpers import to_placeholder, upload_quantized
from tests.ops.moe.layer_helpers import make_layer_inputs, make_weight_placeholders
from tools.run_bundle import BundleProgram


def call_layer(stream, grad_y, *inputs):
    y, saved = cudrv.moe_forward_train(*inputs, stream=stream)
    gradients = cudrv.moe_backward(grad_y, saved, stream=stream)
    return [y, *vars(gradients).values(), cudrv.moe_forward(*inputs, activation="geglu", stream=stream)]


def test_c_launches_the_plan_of_each_token_count(tmp_path):
    def call_ops(make, stream, count):
        weights = make_weight_placeholders(stream, 8, 272, 128)
        call_layer(
            stream, make((count, 272)), make((count, 272)), make((count, 2), I32), make((count, 2), F32), *weights
        )

    steps = export_steps(tmp_path, call_ops)
    calls = [
        Call(step, plan, count)
        for count in {*list_class_ends(steps), *range(0, 4096, 199)}
        for step, plan in record_steps(call_ops, make_dry_run(), count).items()
    ]
    assert_c_launches_plans(tmp_path / "ops", calls, "c99")


@pytest.mark.gpu
def test_c_and_a_loaded_bundle_give_the_same_bits_as_the_ops(stream, tmp_path):
    def run_in_python(step, operands):
        arrays = {name: cudrv.to_device(host, stream=stream) for name, host in operands.items()}
        return {name: array.numpy(stream=stream) for name, array in bundle.run(step, **arrays, stream=stream).items()}

    inputs, grad_y = make_layer_inputs(400).quantize_weights(), make_normal_array((400, 144), seed=1)
    with cudrv.export_bundle(tmp_path, "layer") as dry_run:
        call_layer(dry_run, *(to_placeholder(dry_run, each) for each in (grad_y, *inputs)))
    bundle, program = cudrv.load_bundle(tmp_path / "layer"), BundleProgram(tmp_path / "layer", tmp_path)

    operands = inputs._asdict() | {
        "grad_y": grad_y,
        "saved_x": inputs.x,
        "saved_routing_weights": inputs.routing_weights,
    }
    for name in "gate_up", "down":
        weight = operands.pop(name)
        operands |= {f"{name}_{key}": weight.get_buffer(key) for key in weight.layout.buffers}
    c_outputs = run_steps(bundle, operands, lambda step, arrays: program.run_step(step, arrays).operands)
    assert c_outputs == run_steps(bundle, operands, run_in_python)

    allocator = GuardedAllocator(stream)
    weights = (upload_quantized(allocator, weight) for weight in inputs[3:])
    for result in call_layer(stream, *map(allocator.copy_of, (grad_y, *inputs[:3])), *weights):
        assert result.numpy(stream=stream).tobytes() in c_outputs
