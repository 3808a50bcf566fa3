"""One exported step gives the bits of the Python op at every token count, from one C process."""

import functools

import numpy as np
import pytest
from cuda.bindings import driver

import cudrv
from cudrv.core.dtypes import I32, U8
from cudrv.runtime.driver import check
from tests.helpers import GUARD_BYTES, POISON, make_normal_array, make_random_weight
from tools.run_bundle import BundleProgram, Run, compute_digest

MAX_TOKEN_COUNT = 4096
TOKEN_COUNTS = range(1, MAX_TOKEN_COUNT + 1)
# The counts at which the loaded bundle is also run from Python.
LOADED_COUNT_STEP = 37
GROUP_COUNT = 4
WEIGHT = make_random_weight("q5_0", (32, 256))

pytestmark = pytest.mark.gpu


class Operands:
    """Flat buffers, on the host and on the device, whose leading parts are a step's operands at any count.

    An output's buffer is poison, with a guard. `group_sizes` has a row for each count.
    """

    def __init__(self, bundle, step, inputs, stream):
        self.stream = stream
        self.output_names = [name for name in bundle.steps[step] if name not in inputs]
        self.host = {
            name: inputs[name].ravel().view(U8) if name in inputs else np.full(spec.nbytes + GUARD_BYTES, POISON, U8)
            for name, spec in bundle.steps[step].items()
        }
        self._device = {name: cudrv.to_device(host, stream=stream) for name, host in self.host.items()}
        self._specs = {count: bundle.get_operand_specs(step, count) for count in TOKEN_COUNTS}

    def get_byte_ranges(self, token_count):
        byte_ranges = {}
        for name, spec in self._specs[token_count].items():
            start = token_count * spec.nbytes if name == "group_sizes" else 0
            byte_ranges[name] = range(start, start + spec.nbytes + (GUARD_BYTES if name in self.output_names else 0))
        return byte_ranges

    def compute_digests(self, token_count, call):
        """Those of the outputs and their guards, after `call` has been given the operands."""
        byte_ranges, views = self.get_byte_ranges(token_count), {}
        for name, spec in self._specs[token_count].items():
            start = byte_ranges[name].start
            views[name] = self._device[name][start : start + spec.nbytes].view(spec.dtype).reshape(spec.shape)
        outputs = [self._device[name][: byte_ranges[name].stop] for name in self.output_names]
        for output in outputs:
            check(driver.cuMemsetD8Async(output.ptr, POISON, output.nbytes, int(self.stream.handle)))
        call(**views)
        return [compute_digest(output.numpy(stream=self.stream)) for output in outputs]


def assert_same_digests(program, bundle, step, inputs, call_op, stream):
    operands = Operands(bundle, step, inputs, stream)
    runs = [Run(count, operands.get_byte_ranges(count), operands.output_names) for count in TOKEN_COUNTS]
    output = program.run_step(step, operands.host, runs)
    assert output.messages == ""
    for count, result in zip(TOKEN_COUNTS, output.results, strict=True):
        assert result.digests == operands.compute_digests(count, call_op), f"the op at token_count {count}"
        if count % LOADED_COUNT_STEP == 1:
            run_step = functools.partial(bundle.run, step, token_count=count, stream=stream)
            assert result.digests == operands.compute_digests(count, run_step), f"the bundle at token_count {count}"


def open_bundle(directory):
    return BundleProgram(directory / "ops", directory), cudrv.load_bundle(directory / "ops")


def test_quantize(stream, tmp_path):
    def call_op(x, group_sizes, **outputs):
        layout = cudrv.group_quantize_layout(x.shape, num_groups=GROUP_COUNT)
        out = cudrv.GroupQuantized.of(layout, {name.removeprefix("out_"): array for name, array in outputs.items()})
        cudrv.group_quantize(x, group_sizes, out=out, stream=stream)

    x = make_normal_array((MAX_TOKEN_COUNT, 64))
    counts = np.arange(MAX_TOKEN_COUNT + 1)
    sizes = np.random.default_rng(0).multinomial(counts, np.full(GROUP_COUNT, 1 / GROUP_COUNT)).astype(I32)
    with cudrv.export_bundle(tmp_path, "ops", max_token_count=MAX_TOKEN_COUNT) as dry_run:
        placeholder = cudrv.empty((dry_run.token_count, x.shape[1]), x.dtype, stream=dry_run)
        cudrv.group_quantize(placeholder, cudrv.empty(GROUP_COUNT, I32, stream=dry_run), stream=dry_run)
    assert_same_digests(*open_bundle(tmp_path), "group_quantize", {"x": x, "group_sizes": sizes}, call_op, stream)


def test_projection(device, stream, tmp_path):
    def call_op(attn, weight, out):
        cudrv.project_heads(attn, device_weight, out=out, stream=stream)

    device_weight = cudrv.QuantizedWeight.from_blocks(WEIGHT.blocks, *WEIGHT.layout, stream=stream)
    attn = make_normal_array((2, MAX_TOKEN_COUNT, 128))
    with cudrv.export_bundle(
        tmp_path, "ops", max_token_count=MAX_TOKEN_COUNT, multiprocessors=device.properties.multiprocessor_count
    ) as dry_run:
        weight = cudrv.QuantizedWeight.from_blocks(WEIGHT.blocks, *WEIGHT.layout, stream=dry_run)
        cudrv.project_heads(
            cudrv.empty((2, dry_run.token_count, 128), attn.dtype, stream=dry_run), weight, stream=dry_run
        )
    program, bundle = open_bundle(tmp_path)
    packed = bundle.run("pack_weight", blocks=cudrv.to_device(WEIGHT.blocks.ravel(), stream=stream), stream=stream)
    inputs = {"attn": attn, "weight": packed["weight"].numpy(stream=stream)}
    assert_same_digests(program, bundle, "project_heads", inputs, call_op, stream)


def test_embedding(stream, tmp_path):
    ids = np.random.default_rng(0).integers(0, 1000, (1, MAX_TOKEN_COUNT), I32)
    tables = {"wte": make_normal_array((1000, 32)), "wpe": make_normal_array((MAX_TOKEN_COUNT, 32), seed=1)}
    with cudrv.export_bundle(tmp_path, "ops", max_token_count=MAX_TOKEN_COUNT) as dry_run:
        placeholders = {name: cudrv.empty(table.shape, table.dtype, stream=dry_run) for name, table in tables.items()}
        cudrv.embed(cudrv.empty((1, dry_run.token_count), I32, stream=dry_run), **placeholders, stream=dry_run)
    call_op = functools.partial(cudrv.embed, stream=stream)
    assert_same_digests(*open_bundle(tmp_path), "embed", {"ids": ids, **tables}, call_op, stream)
