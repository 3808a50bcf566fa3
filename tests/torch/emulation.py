"""Runs cudrv.torch on CPU tensors: each call is planned as on a GPU, and its launches are replaced by the reference."""

import numpy as np
import torch

import cudrv
from cudrv import reference
from cudrv.core.array_spec import ArraySpec
from cudrv.core.dtypes import to_numpy_dtype
from cudrv.core.plan import DeviceProperties
from cudrv.core.plan_builder import PlanBuilder
from cudrv.ops.attention import api as attention_api
from cudrv.ops.copy import api as copy_api
from cudrv.ops.embedding import api as embedding_api
from cudrv.ops.fp8 import api as fp8_api
from cudrv.ops.fp8.activation import to_activation
from cudrv.ops.gemm import api as gemm_api
from cudrv.ops.gguf import api as gguf_api
from cudrv.ops.gguf import weight as gguf_weight
from cudrv.ops.moe import api as moe_api
from cudrv.ops.moe import combine_api, layer_api
from cudrv.runtime.dispatch import TensorStream
from cudrv.torch import fp8, library, tensors
from tests.helpers import to_bits
from tests.ops.fp8.helpers import poison_unused_capacity
from tests.torch.helpers import to_numpy

ROUTING_ARRAYS = "sizes", "starts", "source_rows", "destinations", "row_weights"


def install_emulation(monkeypatch):
    stream = TensorStream(0, 0, tensors.make_allocator(torch.device("cpu")))
    monkeypatch.setattr(library, "_get_active_stream", lambda tensor: stream)
    for module in embedding_api, fp8_api:
        monkeypatch.setattr(module, "is_on_device", torch.is_tensor)
    for module in attention_api, copy_api, embedding_api, fp8, fp8_api, gguf_api, gguf_weight, moe_api:
        monkeypatch.setattr(module, "dispatch_op", emulate_op)
    for module in combine_api, gemm_api, layer_api:
        monkeypatch.setattr(module, "dispatch_op", emulate_op)


def emulate_op(planner, stream, operands, *options):
    given = {name: tensor for name, tensor in operands.items() if tensor is not None}
    assert not any(tensor.is_neg() for tensor in given.values())
    specs = {name: ArraySpec(tuple(t.shape), to_numpy_dtype(t.dtype), t.stride()) for name, t in given.items()}
    plan = PlanBuilder(specs, DeviceProperties(132)).build(planner, options)
    missing_names = [name for name in plan.operands if name not in given and name not in plan.constants]
    allocated = {name: stream.allocate_tensor(plan.operands[name]) for name in missing_names}
    arrays = {name: to_numpy(tensor) for name, tensor in (given | allocated).items()}
    results = globals()[planner.__name__.replace("plan_", "compute_")](arrays, *options)
    for name, result in results.items():
        arrays[name][...] = result.view(arrays[name].dtype).reshape(arrays[name].shape)
    return plan.layout, allocated


def compute_repeat_kv(arrays, num_heads):
    return {"out": reference.repeat_kv(arrays["kv"], num_heads)}


def compute_repeat_kv_backward(arrays, num_kv_heads):
    return {"out": reference.repeat_kv_backward(arrays["grad"], num_kv_heads)}


def compute_copy_array(arrays, dtype):
    return {"out": reference.copy_array(arrays["source"], dtype=arrays["out"].dtype)}


def compute_embed(arrays, start):
    return {"out": reference.embed(arrays["ids"], arrays["wte"], arrays.get("wpe"), start=arrays.get("start", start))}


def compute_embed_backward(arrays, start):
    reference.embed_backward(*map(arrays.get, ("grad", "ids", "dwte", "dwpe")), start=arrays.get("start", start))
    return {}


def make_weight(arrays, layout):
    """The packed buffer starts with the file's blocks."""
    return reference.QuantizedWeight.from_blocks(arrays["weight"].reshape(-1)[: layout.file_bytes], *layout)


def compute_linear(arrays, layout, exceeds_fp16, adds_to_out):
    residual = arrays.get("out" if adds_to_out else "residual")
    return {"out": reference.linear(arrays["x"], make_weight(arrays, layout), arrays.get("bias"), residual)}


def compute_project_heads(arrays, layout, exceeds_fp16):
    return {"out": reference.project_heads(arrays["attn"], make_weight(arrays, layout), arrays.get("bias"))}


def compute_dequantize_rows(arrays, layout, dtype):
    return {"out": reference.dequantize_rows(make_weight(arrays, layout), arrays.get("rows"), dtype=dtype)}


def compute_route(arrays, num_experts, alignment, out_alignment, expert_offset):
    options = {"weights": arrays.get("weights"), "alignment": alignment, "expert_offset": expert_offset}
    routing = reference.route(arrays["expert_ids"], num_experts, **options)
    return {f"out.{name}": value for name, value in vars(routing).items() if isinstance(value, np.ndarray)}


def compute_group_quantize(arrays, host_groups, *options):
    names = "block rowwise columnwise dtype pow2_scales epsilon dbias activation alignment scale_layout"
    keywords = dict(zip(names.split(), options[:-1], strict=True))
    keywords |= {name: arrays.get(name) for name in ("gather", "row_weights", "grad")}
    if "noop" in arrays and arrays["noop"].item() == 1:
        return {}
    keywords["alignment"] = keywords["alignment"] or host_groups.alignment
    if host_groups.input_is_padded:
        sizes = cudrv.Groups(arrays["group_sizes"], None, keywords["alignment"])
    else:
        sizes = reference.DeviceSizes(arrays["group_sizes"]) if "group_sizes" in arrays else host_groups.sizes
    q = reference.group_quantize(arrays["x"], sizes, **keywords)
    poisoned = poison_unused_capacity(q)
    results = {}
    for name in q.layout.buffers:
        bits = to_bits(q.get_buffer(name))
        is_written = bits == to_bits(poisoned.get_buffer(name))
        results[f"out.{name}"] = np.where(is_written, bits, to_bits(arrays[f"out.{name}"]))
    return results


def compute_group_dequantize(arrays, layout, direction, dtype):
    return {"out": reference.group_dequantize(make_quantized(arrays, "q", layout), dtype=dtype, direction=direction)}


def make_quantized(arrays, name, layout):
    """The operand `name`. The buffers that the op does not take are zeros. A weight's sizes follow from its shape."""
    buffers = {key: np.zeros(spec.shape, spec.dtype) for key, spec in layout.buffers.items()}
    buffers["sizes"][:] = layout.shape[-2]
    buffers |= {
        key: arrays[f"{name}.{key}"].view(spec.dtype)
        for key, spec in layout.buffers.items()
        if f"{name}.{key}" in arrays
    }
    buffers["starts"][1:] = np.cumsum(buffers["sizes"] + -buffers["sizes"] % layout.alignment)
    return reference.GroupQuantized.of(layout, buffers)


def keep_padding_rows(result, target, q):
    """The kernels write only the real rows."""
    merged = target.copy()
    for group in q.split():
        merged[group.start : group.start + group.size] = result[group.start : group.start + group.size]
    return merged


def compute_group_gemm(arrays, a_layout, w_layout, dtype):
    a, w = make_quantized(arrays, "a", a_layout), make_quantized(arrays, "w", w_layout)
    return {
        "out": keep_padding_rows(reference.group_gemm(a, w, bias=arrays.get("bias"), dtype=dtype), arrays["out"], a)
    }


def compute_group_gemm_dgrad(arrays, g_layout, w_layout, dtype):
    g, w = make_quantized(arrays, "g", g_layout), make_quantized(arrays, "w", w_layout)
    return {"out": keep_padding_rows(reference.group_gemm_dgrad(g, w, dtype=dtype), arrays["out"], g)}


def compute_group_gemm_wgrad(arrays, g_layout, a_layout, dtype, accumulate):
    g, a = make_quantized(arrays, "g", g_layout), make_quantized(arrays, "a", a_layout)
    reference.group_gemm_wgrad(g, a, dtype=dtype, accumulate=accumulate, out=arrays["out"])
    return {}


def make_routing(arrays, prefix=""):
    return cudrv.Routing(*(arrays.get(prefix + name) for name in ROUTING_ARRAYS), 128)


def compute_combine_rows(arrays, dtype):
    return {"out": reference.combine_rows(arrays["rows"], make_routing(arrays), arrays.get("weights"), dtype=dtype)}


def compute_combine_rows_backward(arrays):
    operands = arrays["grad_y"], arrays["rows"], make_routing(arrays), arrays.get("weights")
    grad_rows, grad_weights = reference.combine_rows_backward(*operands)
    written_rows = arrays["destinations"][arrays["destinations"] >= 0]
    arrays["grad_rows"][written_rows] = grad_rows[written_rows]
    return {} if grad_weights is None else {"grad_weights": grad_weights}


def call_layer(function, arrays, gate_up_layout, down_layout, activation, expert_offset):
    weights = make_quantized(arrays, "gate_up", gate_up_layout), make_quantized(arrays, "down", down_layout)
    inputs = arrays["x"], arrays["expert_ids"], arrays["routing_weights"]
    return function(*inputs, *weights, activation=activation, expert_offset=expert_offset)


def compute_moe_forward(arrays, *options):
    return {"out": call_layer(reference.moe_forward, arrays, *options)}


def compute_moe_forward_train(arrays, *options):
    y, saved = call_layer(reference.moe_forward_train, arrays, *options)
    routing = {f"saved.{name}": getattr(saved.routing, name) for name in ROUTING_ARRAYS}
    return {"out": y, "saved.preactivation": saved.preactivation, **routing}


def compute_moe_backward(arrays, gate_up_layout, down_layout, activation, *options):
    weights = make_quantized(arrays, "gate_up", gate_up_layout), make_quantized(arrays, "down", down_layout)
    inputs = arrays["saved.x"], arrays["saved.routing_weights"]
    routing = make_routing(arrays, "saved.")
    saved = cudrv.MoeSaved(*inputs, *weights, to_activation(activation), routing, arrays["saved.preactivation"])
    keywords = dict(zip(("dtype", "grad_dtype", "weight_gradients", "accumulate"), options, strict=True))
    out = cudrv.MoeGradients(None, None, arrays.get("out.gate_up"), arrays.get("out.down"))
    gradients = reference.moe_backward(arrays["grad_y"], saved, **keywords, out=out)
    return {"out.x": gradients.x, "out.routing_weights": gradients.routing_weights}
