"""Selects the projection's kernel config with the lowest estimated duration."""

import functools
import math
from collections import defaultdict

from cudrv.core.arithmetic import round_up_to_size_class
from cudrv.core.plan import CACHED_PLANS, DeviceProperties
from cudrv.ops.gguf.cost_model import CostModel, Workload
from cudrv.ops.gguf.fitted_costs import COST_MODEL
from cudrv.ops.gguf.kernel_config import (
    MAX_DECODE_TOKENS,
    MAX_SPLIT_K,
    MAX_SPLIT_K_TILE_TOKENS,
    MIN_STAGES,
    KernelConfig,
    Problem,
    Tile,
)

# Up to this many tokens, the widest decode tiles are candidates too.
MAX_TOKENS_FOR_DECODE_TILES = 192
# Decode plans for this SM count on every card, so that its summation order does not depend on the actual count.
DECODE_SM_COUNT = 132


def select_kernel_config(problem: Problem, properties: DeviceProperties, model: CostModel = COST_MODEL) -> KernelConfig:
    """The fastest candidate by `model`. In decode, the summation order is the same for every token count."""
    if problem.total_token_count <= MAX_DECODE_TOKENS:
        single_token = problem._replace(batch_size=1, token_count=1)
        configs = _select_decode_configs(single_token, properties.max_cluster_size, model)
        return next(config for config in configs if config.tile.token_count >= problem.total_token_count)
    size_class = problem._replace(
        batch_size=round_up_to_size_class(problem.batch_size), token_count=round_up_to_size_class(problem.token_count)
    )
    return _select_fastest_config(size_class, properties, model)


def list_candidates(problem: Problem, properties: DeviceProperties) -> list[Workload]:
    """The workload of each config that `select_kernel_config` may return, whatever the model's constants."""
    if problem.total_token_count <= MAX_DECODE_TOKENS:
        properties = properties._replace(sm_count=DECODE_SM_COUNT)
    candidates = []
    for tile in _list_candidate_tiles(problem):
        for config in list_kernel_configs(problem, tile, properties.max_cluster_size):
            workload = Workload.from_config(problem, config, properties)
            # Split-K only serves to occupy idle SMs, and there are none with a second wave.
            if workload.wave_count > 1 and config.split_k > 1:
                break
            candidates.append(workload)
    return candidates


def list_tiles(problem: Problem) -> list[Tile]:
    """Every tile that computes `problem` within its accuracy limit."""
    return [tile for tile in COST_MODEL.get_tiles(problem.uses_exact_tiles) if problem.supports_tile(tile)]


def list_kernel_configs(problem: Problem, tile: Tile, max_cluster_size: int = MAX_SPLIT_K) -> list[KernelConfig]:
    """Every config of `tile` that can be launched, by increasing split-K."""
    max_split_k = 1
    if tile.token_count <= MAX_SPLIT_K_TILE_TOKENS:
        max_split_k = min(problem.count_k_steps(tile), MAX_SPLIT_K, max_cluster_size)
    configs = (KernelConfig.from_tile(problem, tile, split_k) for split_k in range(1, max_split_k + 1))
    return [config for config in configs if config.stage_count >= MIN_STAGES]


@functools.lru_cache(maxsize=CACHED_PLANS)
def _select_fastest_config(problem: Problem, properties: DeviceProperties, model: CostModel) -> KernelConfig:
    return min(list_candidates(problem, properties), key=model.estimate_ns).config


def _list_candidate_tiles(problem: Problem) -> list[Tile]:
    tiles = list_tiles(problem)
    if problem.total_token_count <= MAX_DECODE_TOKENS:
        width = min(tile.token_count for tile in tiles if tile.token_count >= problem.total_token_count)
        return [tile for tile in tiles if tile.token_count == width]
    if problem.total_token_count <= MAX_TOKENS_FOR_DECODE_TILES:
        return [tile for tile in tiles if tile.token_count >= MAX_DECODE_TOKENS]
    return [tile for tile in tiles if tile.token_count > MAX_DECODE_TOKENS]


@functools.lru_cache(maxsize=CACHED_PLANS)
def _select_decode_configs(problem: Problem, max_cluster_size: int, model: CostModel) -> list[KernelConfig]:
    """A config for each decode tile width, narrowest first.

    They share one K partition, (chunks_per_stage, split_k), so that a token's bits do not depend on its batch. It is
    the partition with the lowest geometric mean duration over the widths.
    """
    properties = DeviceProperties(DECODE_SM_COUNT, max_cluster_size)
    widths = sorted({tile.token_count for tile in list_tiles(problem) if tile.token_count <= MAX_DECODE_TOKENS})

    fastest_by_partition: dict[tuple[int, int], dict[int, tuple[float, KernelConfig]]] = defaultdict(dict)
    for width in widths:
        for workload in list_candidates(problem._replace(token_count=width), properties):
            config = workload.config
            fastest_by_width = fastest_by_partition[config.tile.chunks_per_stage, config.split_k]
            estimate = model.estimate_ns(workload), config
            fastest_by_width[width] = min(fastest_by_width.get(width, estimate), estimate)

    complete_partitions = [by_width for by_width in fastest_by_partition.values() if len(by_width) == len(widths)]
    selected = min(complete_partitions, key=lambda by_width: math.prod(ns for ns, _ in by_width.values()))
    return [config for _, config in selected.values()]
