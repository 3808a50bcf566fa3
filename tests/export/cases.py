"""Sequences of ops to export, which cover every family."""

import re

import numpy as np

import cudrv
from cudrv.core.dtypes import F32
from tests.helpers import make_normal_array, make_random_weight

RNG = np.random.default_rng(0)
X, IDS, WEIGHT = make_normal_array((300, 256)), RNG.integers(0, 9, (2, 2500)), make_random_weight("q5_0", (520, 1024))
K_QUANT_WEIGHT = make_random_weight("q4_k", (520, 1024))


def call_fp8(stream, x, group_sizes):
    q = cudrv.group_quantize(x, group_sizes, columnwise=True, dbias=True, epsilon=1e-4, stream=stream)
    return [q.dbias, cudrv.group_dequantize(q, direction="columnwise", stream=stream)]


def call_host_sizes(stream, x):
    q = cudrv.group_quantize(x, [100, 0, 200], block="2d", stream=stream)
    return [q.rowwise, q.rowwise_scale_inv]


def call_moe(stream, x, expert_ids):
    q = cudrv.group_quantize(x, cudrv.route(expert_ids, 9, alignment=16, stream=stream), stream=stream)
    return [cudrv.group_dequantize(q, stream=stream)]


def call_projection(stream, blocks, attn, bias):
    weight = cudrv.QuantizedWeight.from_blocks(blocks, *WEIGHT.layout, stream=stream)
    return [cudrv.project_heads(attn, weight, bias, stream=stream), cudrv.dequantize_rows(weight, stream=stream)]


def call_linear(stream, blocks, x, residual):
    weight = cudrv.QuantizedWeight.from_blocks(blocks, *K_QUANT_WEIGHT.layout, stream=stream)
    return [cudrv.linear(x, weight, residual=residual, stream=stream)]


def call_gqa(stream, kv, grad):
    return [cudrv.repeat_kv(kv, 6, stream=stream), cudrv.repeat_kv_backward(grad, 3, stream=stream)]


def call_embedding(stream, ids, wte, wpe, grad, dwte, dwpe):
    cudrv.embed_backward(grad, ids, dwte, dwpe, start=5, stream=stream)
    return [cudrv.embed(ids, wte, wpe, stream=stream), dwte, dwpe]


TABLES = {
    name: make_normal_array((row_count, 64), seed=row_count)
    for name, row_count in {"wte": 9, "wpe": 2500, "dwte": 10, "dwpe": 2505}.items()
}
# A function of ops, and its inputs under the names that the ops give them.
CASES = {
    "fp8": (call_fp8, {"x": X, "group_sizes": np.array([100, 0, 150])}),
    "host_sizes": (call_host_sizes, {"x": X}),
    "moe": (call_moe, {"x": X, "expert_ids": RNG.integers(-1, 9, (300, 8))}),
    "decode": (
        call_projection,
        {"blocks": WEIGHT.blocks, "attn": make_normal_array((8, 3, 128)), "bias": make_normal_array(520)},
    ),
    "prefill": (
        call_projection,
        {"blocks": WEIGHT.blocks, "attn": make_normal_array((8, 2000, 128)), "bias": make_normal_array(520, F32)},
    ),
    "linear": (
        call_linear,
        {"blocks": K_QUANT_WEIGHT.blocks, "x": make_normal_array((3, 1024)), "residual": make_normal_array((3, 520))},
    ),
    "gqa": (call_gqa, {"kv": make_normal_array((2, 2, 9, 64)), "grad": make_normal_array((2, 6, 9, 64))}),
    "embedding": (call_embedding, {"ids": IDS, "grad": make_normal_array((*IDS.shape, 64)), **TABLES}),
}


def call_case(stream, name):
    """Calls the case's ops on placeholders of a dry run."""
    call_ops, inputs = CASES[name]
    call_ops(stream, **{key: cudrv.empty(host.shape, host.dtype, stream=stream) for key, host in inputs.items()})


def export_case(directory, name, **options):
    with cudrv.export_bundle(directory, name, **options) as stream:
        call_case(stream, name)
    return directory / name


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def convert_to_crlf(bundle_directory):
    """Converts the text files, as a Git checkout with core.autocrlf=true does."""
    for path in bundle_directory.iterdir():
        if path.suffix in (".h", ".json"):
            path.write_bytes(re.sub(rb"\r?\n", b"\r\n", path.read_bytes()))
