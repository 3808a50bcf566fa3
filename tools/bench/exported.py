"""One exported step of each family, run by a C program at several token counts, beside the op called from Python."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import cudrv
from cudrv import reference, timing
from cudrv.core.array_spec import Shape
from cudrv.core.dtypes import BF16, E4M3, F32, I32
from tools.bench.common import BenchmarkContext, Row
from tools.run_bundle import BundleProgram, Run

TOKEN_COUNTS = 1, 16, 100, 700, 4096
MAX_TOKEN_COUNT = TOKEN_COUNTS[-1]
GROUP_COUNT = 16
WEIGHT_SHAPE = 3584, 3584
VOCABULARY_SIZE = 20_000
TOP_K = 2
HIDDEN_SIZE = 1024
EXPERT_LAYOUTS = {
    "gate_up": cudrv.group_quantize_layout((GROUP_COUNT, 2 * 512, HIDDEN_SIZE), block="2d"),
    "down": cudrv.group_quantize_layout((GROUP_COUNT, HIDDEN_SIZE, 512), block="2d"),
}
FP8_BUFFERS = "rowwise", "rowwise_scale_inv"

type Arrays = dict[str, NDArray[Any]]


class Case(NamedTuple):
    """`make_call` takes a stream and device inputs. `get_shapes` gives the inputs' shapes at a token count."""

    make_call: Callable[..., Callable[..., object]]
    get_shapes: Callable[[int], dict[str, Shape]]


def _make_normal_array(shape: Shape) -> NDArray[Any]:
    sample = np.random.default_rng(0).standard_normal(min(math.prod(shape), 100_003), F32)
    return np.resize(sample.astype(BF16), shape)


@functools.cache
def _make_blocks() -> NDArray[Any]:
    rows = _make_normal_array((WEIGHT_SHAPE[0] // 32, WEIGHT_SHAPE[1]))
    return np.tile(reference.QuantizedWeight.from_float(rows, "q5_0").blocks, (32, 1, 1))


def _bind_op(op: Callable[..., object], **options: Any) -> Callable[..., Callable[..., object]]:
    return lambda stream, **inputs: functools.partial(op, **inputs, **options, stream=stream)


def _bind_product(op: Callable[..., object], stream: Any, blocks: Any, **inputs: Any) -> Callable[..., object]:
    weight = cudrv.QuantizedWeight.from_blocks(blocks, "q5_0", WEIGHT_SHAPE, stream=stream)
    return functools.partial(op, **inputs, weight=weight, stream=stream)


def _bind_layer(stream: Any, x: Any, expert_ids: Any, routing_weights: Any, **buffers: Any) -> Callable[..., object]:
    weights = []
    for name, layout in EXPERT_LAYOUTS.items():
        arrays = {key: buffers[f"{name}_{key}"] for key in FP8_BUFFERS}
        # The layer does not read a weight's groups.
        weights.append(cudrv.GroupQuantized(layout, cudrv.Groups(None, None), **arrays))
    return functools.partial(cudrv.moe_forward, x, expert_ids, routing_weights, *weights, stream=stream)


def _get_layer_shapes(token_count: int) -> dict[str, Shape]:
    shapes: dict[str, Shape] = dict.fromkeys(("expert_ids", "routing_weights"), (token_count, TOP_K))
    for name, layout in EXPERT_LAYOUTS.items():
        shapes |= {f"{name}_{key}": layout.buffers[key].shape for key in FP8_BUFFERS}
    return shapes | {"x": (token_count, HIDDEN_SIZE)}


CASES = {
    "group_quantize": Case(
        _bind_op(cudrv.group_quantize, columnwise=True),
        lambda count: {"x": (count, 4096), "group_sizes": (GROUP_COUNT,)},
    ),
    "moe_forward": Case(_bind_layer, _get_layer_shapes),
    "linear": Case(
        functools.partial(_bind_product, cudrv.linear),
        lambda count: {"blocks": _make_blocks().shape, "x": (count, WEIGHT_SHAPE[1])},
    ),
    "project_heads": Case(
        functools.partial(_bind_product, cudrv.project_heads),
        lambda count: {"blocks": _make_blocks().shape, "attn": (28, count, 128)},
    ),
    "repeat_kv": Case(_bind_op(cudrv.repeat_kv, num_heads=28), lambda count: {"kv": (1, 4, count, 128)}),
    "embed": Case(
        _bind_op(cudrv.embed),
        lambda count: {"ids": (4, count), "wte": (VOCABULARY_SIZE, 512), "wpe": (MAX_TOKEN_COUNT, 512)},
    ),
}


def benchmark_bundles(context: BenchmarkContext) -> Iterator[Row]:
    for op, case in CASES.items():
        token_counts = [count for count in TOKEN_COUNTS if context.is_selected((op, count))]
        if not token_counts:
            continue
        inputs = {count: _make_inputs(case, count) for count in token_counts}
        with tempfile.TemporaryDirectory() as directory:
            runs, times = _time_in_c(Path(directory), op, case, inputs)
        for run, us in zip(runs, times, strict=True):
            python_us = _time_in_python(case, inputs[run.token_count], run.set_count, context)
            yield {"op": op, "token_count": run.token_count, "us": us, "python_us": python_us}


def _make_inputs(case: Case, token_count: int) -> Arrays:
    rng = np.random.default_rng(0)
    makers: dict[str, Callable[[Shape], NDArray[Any]]] = {
        "blocks": lambda _: _make_blocks(),
        "group_sizes": lambda _: rng.multinomial(token_count, np.full(GROUP_COUNT, 1 / GROUP_COUNT)),
        "ids": lambda shape: rng.integers(0, VOCABULARY_SIZE, shape, I32),
        "expert_ids": lambda shape: rng.integers(0, GROUP_COUNT, shape, I32),
    }
    for name in EXPERT_LAYOUTS:
        makers[f"{name}_rowwise"] = lambda shape: _make_normal_array(shape).astype(E4M3)
        makers[f"{name}_rowwise_scale_inv"] = lambda shape: np.full(shape, HIDDEN_SIZE**-0.5, F32)
    return {name: makers.get(name, _make_normal_array)(shape) for name, shape in case.get_shapes(token_count).items()}


def _time_in_c(directory: Path, op: str, case: Case, inputs: dict[int, Arrays]) -> tuple[list[Run], list[float]]:
    """`inputs` are by token count. All counts run in one process."""
    first_inputs = next(iter(inputs.values()))
    with cudrv.export_bundle(directory, op, max_token_count=MAX_TOKEN_COUNT) as dry_run:
        shapes = case.get_shapes(dry_run.token_count)
        placeholders = {name: cudrv.empty(shapes[name], a.dtype, stream=dry_run) for name, a in first_inputs.items()}
        case.make_call(dry_run, **placeholders)()
    bundle = cudrv.load_bundle(directory / op)
    program = BundleProgram(directory / op, directory)

    buffers = {name: np.zeros(spec.shape, spec.dtype) for name, spec in bundle.steps[op].items()}
    if "pack_weight" in bundle.steps:
        packing_operands = {"blocks": first_inputs["blocks"], "weight": buffers["weight"]}
        buffers["weight"] = program.run_step("pack_weight", packing_operands).operands["weight"]
    input_names = buffers.keys() & first_inputs.keys()
    # An input's buffer has its values at each count, one after another.
    buffers |= {name: np.concatenate([arrays[name].ravel() for arrays in inputs.values()]) for name in input_names}

    runs = []
    offsets = dict.fromkeys(buffers, 0)
    for token_count in inputs:
        specs = bundle.get_operand_specs(op, token_count)
        byte_ranges = {name: range(offsets[name], offsets[name] + spec.nbytes) for name, spec in specs.items()}
        offsets |= {name: byte_ranges[name].stop for name in input_names}
        set_count = timing.count_operand_sets(sum(spec.nbytes for spec in specs.values()))
        call_count = len(timing.repeat_calls([object] * set_count))
        runs.append(Run(token_count, byte_ranges, set_count=set_count, call_count=call_count))
    output = program.run_step(op, buffers, runs)
    if output.messages:
        raise SystemExit(output.messages)
    return runs, [result.us for result in output.results]


def _time_in_python(case: Case, inputs: Arrays, set_count: int, context: BenchmarkContext) -> float:
    stream = context.stream

    def make_call_with_out() -> Callable[[], object]:
        call = case.make_call(stream, **{name: cudrv.to_device(a, stream=stream) for name, a in inputs.items()})
        return functools.partial(call, out=call())

    return timing.time_us([make_call_with_out() for _ in range(set_count)], stream=stream)


SUITES = {"exported": benchmark_bundles}
