"""The model of a projection's duration. The heuristics minimize it, and tools.tune fits its constants."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div
from cudrv.core.plan import DeviceProperties
from cudrv.ops.gguf.kernel_config import KernelConfig, Problem, Tile

# A cluster of over two blocks must fit in one GPC. GPC sizes differ between cards, so the model assumes that such
# clusters can use 120 of 132 SMs, in GPCs of 16.
SMS_PER_TPC = 2
SMS_PER_GPC = 16
CLUSTER_SM_FRACTION = 120 / 132


class MainloopCost(NamedTuple):
    """Nanoseconds per chunk of 64 columns: `per_wave_ns` for each wave, plus `per_block_ns` for each block of an SM."""

    per_wave_ns: float
    per_block_ns: float = 0


class Workload(NamedTuple):
    """What the busiest SM executes under one kernel config. It does not depend on the model's constants."""

    config: KernelConfig
    uses_exact_tiles: bool
    weight_bytes: int
    block_count: int
    wave_count: int
    chunks_per_block: int

    @classmethod
    def from_config(cls, problem: Problem, config: KernelConfig, properties: DeviceProperties) -> Workload:
        tile = config.tile
        block_count = _count_blocks_on_busiest_sm(problem.count_tiles(tile), config.split_k, properties.sm_count)
        return cls(
            config,
            problem.uses_exact_tiles,
            problem.weight.file_bytes,
            block_count,
            wave_count=ceil_div(block_count, tile.blocks_per_sm),
            chunks_per_block=ceil_div(problem.count_k_steps(tile), config.split_k) * tile.chunks_per_stage,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class CostModel:
    """The fitted constants. The keys of the two tables are also the tiles that a plan may choose."""

    bytes_per_ns: float  # the bandwidth at which the weights stream
    launch_ns: float
    store_ns: float  # per token and warpgroup of a tile
    reduction_ns: float  # the same, for the split-K reduction
    cluster_ns: float  # launching and synchronizing a cluster
    prefetch_stall_ns: float  # lost if the next kernel's blocks cannot become resident and prefetch their weights
    default_tiles: Mapping[Tile, MainloopCost]
    exact_tiles: Mapping[Tile, MainloopCost]  # see Problem.uses_exact_tiles

    def get_tiles(self, uses_exact_tiles: bool) -> Mapping[Tile, MainloopCost]:
        return self.exact_tiles if uses_exact_tiles else self.default_tiles

    def estimate_ns(self, workload: Workload) -> float:
        """The duration of one launch in a chain of dependent launches."""
        tile = workload.config.tile
        cost = self.get_tiles(workload.uses_exact_tiles)[tile]
        chunk_ns = workload.wave_count * cost.per_wave_ns + workload.block_count * cost.per_block_ns
        compute_ns = workload.chunks_per_block * chunk_ns
        memory_ns = workload.weight_bytes / self.bytes_per_ns
        # A smooth maximum, since compute and memory overlap only in part.
        mainloop_ns = math.hypot(compute_ns, memory_ns)

        output_size = workload.block_count * tile.token_count * tile.warpgroup_count
        overhead_ns = self.launch_ns + output_size * self.store_ns
        if 2 * workload.block_count > tile.blocks_per_sm:
            overhead_ns += self.prefetch_stall_ns
        split_k_ns = self.cluster_ns + output_size * self.reduction_ns if workload.config.split_k > 1 else 0
        return mainloop_ns + overhead_ns + split_k_ns


def _count_blocks_on_busiest_sm(cluster_count: int, cluster_size: int, sm_count: int) -> int:
    if cluster_size <= SMS_PER_TPC:
        return ceil_div(cluster_count * cluster_size, sm_count)
    usable_sm_count = round(CLUSTER_SM_FRACTION * sm_count)
    gpc_count, remaining_sm_count = divmod(usable_sm_count, SMS_PER_GPC)

    def count_fitting_clusters(blocks_per_sm: int) -> int:
        clusters_per_gpc = SMS_PER_GPC * blocks_per_sm // cluster_size
        return gpc_count * clusters_per_gpc + remaining_sm_count * blocks_per_sm // cluster_size

    block_count = ceil_div(cluster_count * cluster_size, usable_sm_count)
    while count_fitting_clusters(block_count) < cluster_count:
        block_count += 1
    return block_count
