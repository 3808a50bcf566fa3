"""Adapts the projection's cost model, in cudrv/ops/gguf, to the tuning tool."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from cuda.core import Stream

from cudrv.core.arithmetic import round_up
from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.gguf import fitted_costs, heuristics
from cudrv.ops.gguf.cost_model import CostModel, MainloopCost, Workload
from cudrv.ops.gguf.fitted_costs import COST_MODEL
from cudrv.ops.gguf.kernel_config import KernelConfig, Problem, Tile
from cudrv.ops.gguf.projection_plan import make_projection_variant, plan_project_heads
from cudrv.ops.gguf.weight import get_packed_array
from cudrv.ops.gguf.weight_formats import FORMATS
from cudrv.runtime.dispatch import dispatch_op
from tools.bench.common import DTYPES
from tools.bench.gguf import Case, make_operand_sets
from tools.tune.adapter import Adapter, Calls, Constants

HEAD_DIM = 128
TABLE_NAMES = "default_tiles", "exact_tiles"
SCALAR_NAMES = [field.name for field in dataclasses.fields(CostModel) if field.name not in TABLE_NAMES]


class ProjectionProblem(NamedTuple):
    quant: str
    dtype: str
    out_features: int
    in_features: int
    token_count: int

    def to_case(self) -> Case:
        return Case(self.quant, self.in_features // HEAD_DIM, HEAD_DIM, self.out_features, self.token_count)

    def to_problem(self) -> Problem:
        return Problem(self.to_case().layout, 1, self.token_count, DTYPES[self.dtype], exceeds_fp16=False)


class ProjectionAdapter(Adapter[ProjectionProblem, Workload]):
    """fp16 is not drawn, since it shares the costs of bf16."""

    problem_type = ProjectionProblem

    def draw_problem(self, rng: np.random.Generator) -> ProjectionProblem:
        def draw_log_uniform(minimum: int, maximum: int) -> int:
            return round(math.exp(rng.uniform(math.log(minimum), math.log(maximum))))

        quant = str(rng.choice(list(FORMATS)))
        return ProjectionProblem(
            quant=quant,
            dtype=str(rng.choice(["bf16", "fp32"], p=[0.7, 0.3])),
            out_features=HEAD_DIM * draw_log_uniform(7, 96),
            in_features=round_up(HEAD_DIM * draw_log_uniform(7, 64), FORMATS[quant].block_columns),
            token_count=draw_log_uniform(2, 4096),
        )

    def list_candidates(self, problem: ProjectionProblem, properties: DeviceProperties) -> dict[str, Workload]:
        workloads = heuristics.list_candidates(problem.to_problem(), properties)
        return {_format_config(workload.config): workload for workload in workloads}

    def get_variant(self, problem: ProjectionProblem, candidate: Workload) -> Variant:
        return make_projection_variant(problem.to_problem(), candidate.config.tile)

    def prepare_calls(self, problem: ProjectionProblem, stream: Stream) -> Callable[[Workload], Calls]:
        case = problem.to_case()
        operand_sets = [
            {"attn": attn, "weight": get_packed_array(weight), "bias": bias, "out": out}
            for attn, weight, bias, out in make_operand_sets(case, DTYPES[problem.dtype], stream)
        ]

        def make_calls(candidate: Workload) -> Calls:
            options = case.layout, False, candidate.config
            return [
                functools.partial(dispatch_op, plan_project_heads, stream, operands, *options)
                for operands in operand_sets
            ]

        return make_calls

    def get_constants(self) -> Constants:
        constants = {name: getattr(COST_MODEL, name) for name in SCALAR_NAMES}
        for table_name in TABLE_NAMES:
            for tile, cost in getattr(COST_MODEL, table_name).items():
                # With one block per SM, blocks and waves are the same count, so per_block_ns stays 0.
                constants |= {f"{table_name} {tile} {field}": ns for field, ns in cost._asdict().items() if ns}
        return constants

    def make_estimator(self, constants: Constants) -> Callable[[Workload], float]:
        model = _make_model(constants)
        return lambda workload: model.estimate_ns(workload) / 1000

    def select_label(self, problem: ProjectionProblem, properties: DeviceProperties, constants: Constants) -> str:
        return _format_config(heuristics.select_kernel_config(problem.to_problem(), properties, _make_model(constants)))

    def format_source(self, constants: Constants) -> str:
        model = _make_model(constants)
        header, opening, _ = inspect.getsource(fitted_costs).partition("COST_MODEL = CostModel(")
        lines = [header + opening, *(f"    {name}={getattr(model, name):g}," for name in SCALAR_NAMES)]
        for table_name in TABLE_NAMES:
            lines.append(f"    {table_name}={{")
            for tile, cost in getattr(model, table_name).items():
                lines.append(
                    f"        {_format_tile(tile)}: MainloopCost({', '.join(f'{ns:g}' for ns in cost if ns)}),"
                )
            lines.append("    },")
        return "\n".join([*lines, ")", ""])


def _make_model(constants: Constants) -> CostModel:
    fields: dict[str, Any] = {name: constants[name] for name in SCALAR_NAMES}
    for table_name in TABLE_NAMES:
        fields[table_name] = {
            tile: MainloopCost._make(constants.get(f"{table_name} {tile} {field}", 0) for field in MainloopCost._fields)
            for tile in getattr(COST_MODEL, table_name)
        }
    return CostModel(**fields)


def _format_tile(tile: Tile) -> str:
    arguments = [tile.token_count, tile.warpgroup_count, tile.chunks_per_stage, tile.blocks_per_sm]
    text = ", ".join(map(str, arguments))
    if any(tile.register_limits):
        text += f", {tile.register_limits}"
    if tile.rounds_weights:
        text += ", rounds_weights=True"
    return f"Tile({text})"


def _format_config(config: KernelConfig) -> str:
    return f"{_format_tile(config.tile)} split_k={config.split_k} stage_count={config.stage_count}"


ADAPTER = ProjectionAdapter()
