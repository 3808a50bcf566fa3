"""The projection's kernel configs: tile shape, split-K, pipeline depth, and the shared-memory layout that follows."""

from __future__ import annotations

from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.dtypes import F16, F32, DType
from cudrv.core.kernel_source import read_constant
from cudrv.core.plan import DeviceProperties
from cudrv.core.symbolic import minimum
from cudrv.ops.gguf.spec import CHUNK_COLUMNS, ROW_TILE_ROWS, WeightLayout

TILE_HEADER = "gguf/projection_tile.cuh"
BARRIER_BYTES = read_constant(TILE_HEADER, "kBarrierBytes")
MAX_STAGES = read_constant(TILE_HEADER, "kMaxStages")
MAX_SPLIT_K_TILE_TOKENS = read_constant(TILE_HEADER, "kMaxSplitKTileTokens")

SHARED_BYTES_PER_SM = 228 << 10
DRIVER_SHARED_BYTES_PER_BLOCK = 1 << 10
SHARED_ALIGNMENT = 1 << 10  # the period of the 128-byte swizzle
WARPS_PER_WARPGROUP = 4
REGISTERS_PER_SM = 1 << 16
DECODER_REGISTERS = 40  # what a consumer thread needs beside its sums
FP32_DECODER_REGISTERS = 80  # the same, if it rounds weights from fp32
FLOAT_STAGE_REGISTERS = 84  # the same, if it holds a whole stage of float weights
MAX_FLOAT_RESIDUAL_TILE_TOKENS = 224
# A warp's fp32 accumulators for this many tokens are one fragment, the unit of the split-K reduction.
FRAGMENT_TOKENS = 8
FRAGMENT_BYTES = ROW_TILE_ROWS * FRAGMENT_TOKENS * F32.itemsize

MAX_SPLIT_K = 8  # the largest portable cluster size
MAX_DECODE_TOKENS = 32
MIN_STAGES = 2
# A persistent block prefetches its next tile, so it can use this many stages even if a tile has fewer K steps.
PERSISTENT_STAGES = 8


class Tile(NamedTuple):
    """The compile-time part of a kernel config.

    `register_limits` are the setmaxnreg values of a consumer and of a helper thread, or zeros for no setmaxnreg.
    With `rounds_weights`, each weight is rounded to the activations' type. Otherwise each group's product is
    scaled in fp32.
    """

    token_count: int
    warpgroup_count: int
    chunks_per_stage: int
    blocks_per_sm: int
    register_limits: tuple[int, int] = (0, 0)
    rounds_weights: bool = False

    @property
    def consumer_warp_count(self) -> int:
        return WARPS_PER_WARPGROUP * self.warpgroup_count

    @property
    def feature_count(self) -> int:
        return ROW_TILE_ROWS * self.consumer_warp_count


class Problem(NamedTuple):
    """All of a projection that its kernel config depends on. `token_count` is per sequence."""

    weight: WeightLayout
    batch_size: int
    token_count: int
    dtype: DType
    exceeds_fp16: bool
    has_residual: bool = False

    @property
    def total_token_count(self) -> int:
        return self.batch_size * self.token_count

    @property
    def uses_exact_tiles(self) -> bool:
        """Whether the tile must come from those that never round a quantized weight.

        They also have fewer blocks on an SM, so in decode only they have room for stages of float weights.
        """
        if self.dtype == F32 or (self.dtype == F16 and self.exceeds_fp16):
            return True
        return self.weight.format.is_float and self.total_token_count <= MAX_DECODE_TOKENS

    def count_helper_warps(self, tile: Tile) -> int:
        """The producer's warp, or a whole warpgroup for the fp32 converters or for setmaxnreg."""
        return WARPS_PER_WARPGROUP if self.dtype == F32 or any(tile.register_limits) else 1

    def count_threads(self, tile: Tile) -> int:
        return 32 * (tile.consumer_warp_count + self.count_helper_warps(tile))

    def supports_tile(self, tile: Tile) -> bool:
        """Whether the weight's type allows `tile`, and leaves it enough registers and shared memory."""
        if self.weight.header_bytes and self.weight.chunks_per_record % tile.chunks_per_stage:
            return False
        if self._spills_registers(tile):
            return False
        return KernelConfig.from_tile(self, tile, split_k=1).stage_count >= MIN_STAGES

    def select_token_extent(self, tile: Tile) -> int:
        """The tokens that a TMA box takes from each sequence: the largest extent that needs the fewest boxes."""
        descending_powers = [1 << exponent for exponent in reversed(range(tile.token_count.bit_length()))]
        extents = [tile.token_count, *(power for power in descending_powers if tile.token_count % power == 0)]
        return min(extents, key=lambda extent: self._count_boxes(tile, extent))

    def count_feature_tiles(self, tile: Tile) -> int:
        return ceil_div(self.weight.shape[0], tile.feature_count)

    def count_tiles(self, tile: Tile) -> int:
        return self.count_feature_tiles(tile) * self._count_boxes(tile, self.select_token_extent(tile))

    def count_k_steps(self, tile: Tile) -> int:
        return ceil_div(self.weight.shape[1], CHUNK_COLUMNS * tile.chunks_per_stage)

    def get_stage_bytes(self, tile: Tile) -> int:
        chunk_weight_bytes = tile.consumer_warp_count * self.weight.chunk_bytes
        chunk_input_bytes = tile.token_count * CHUNK_COLUMNS * self.dtype.itemsize
        header_bytes = tile.consumer_warp_count * self.weight.header_bytes
        return tile.chunks_per_stage * (chunk_weight_bytes + chunk_input_bytes) + header_bytes

    def _spills_registers(self, tile: Tile) -> bool:
        """The tiles are sized for types that are decoded in 16-bit pairs. The others need more registers."""
        weight_format = self.weight.format
        register_limit = REGISTERS_PER_SM // (self.count_threads(tile) * tile.blocks_per_sm)
        accumulator_count = tile.token_count // 2
        if not tile.rounds_weights:
            # The product is as large as the accumulators, and so is the activations' sum that an offset needs.
            if weight_format.is_float:
                return 2 * accumulator_count + FLOAT_STAGE_REGISTERS > register_limit
            return weight_format.has_offset and 3 * accumulator_count + DECODER_REGISTERS > register_limit
        if weight_format.is_float and self.has_residual and tile.token_count > MAX_FLOAT_RESIDUAL_TILE_TOKENS:
            return True
        consumer_limit = tile.register_limits[0] or register_limit
        decodes_in_fp32 = weight_format.has_offset or weight_format.is_float
        return decodes_in_fp32 and accumulator_count + FP32_DECODER_REGISTERS > consumer_limit

    def _count_boxes(self, tile: Tile, token_extent: int) -> int:
        sequences_per_box = tile.token_count // token_extent
        return ceil_div(self.token_count, token_extent) * ceil_div(self.batch_size, sequences_per_box)


class KernelConfig(NamedTuple):
    """A cluster of `split_k` blocks computes a tile. Each block has a pipeline of `stage_count` stages."""

    tile: Tile
    split_k: int
    stage_count: int

    @classmethod
    def from_tile(cls, problem: Problem, tile: Tile, split_k: int) -> KernelConfig:
        """With as many stages as are useful and fit while `tile.blocks_per_sm` blocks share an SM."""
        config = cls(tile, split_k, stage_count=0)
        block_bytes = SHARED_BYTES_PER_SM // tile.blocks_per_sm // SHARED_ALIGNMENT * SHARED_ALIGNMENT
        available_bytes = block_bytes - DRIVER_SHARED_BYTES_PER_BLOCK - BARRIER_BYTES
        if not config.epilogue_aliases_stages:
            available_bytes -= config.get_epilogue_bytes(problem)
        fitting_stage_count = available_bytes // problem.get_stage_bytes(tile)

        k_steps_per_block = ceil_div(problem.count_k_steps(tile), split_k)
        useful_stage_count = max(k_steps_per_block, MIN_STAGES if split_k > 1 else PERSISTENT_STAGES)
        return config._replace(stage_count=min(fitting_stage_count, useful_stage_count, MAX_STAGES))

    @property
    def epilogue_aliases_stages(self) -> bool:
        """A separate buffer for a wide tile's partial sums would leave too few stages, so they reuse the stages."""
        return self.split_k > 1 and self.tile.token_count > MAX_DECODE_TOKENS

    def get_epilogue_bytes(self, problem: Problem) -> int:
        """The size of the buffer for the received partial sums, or without split-K for the output tile."""
        if self.split_k == 1:
            return self.tile.feature_count * self.tile.token_count * problem.dtype.itemsize
        fragment_count = self.tile.consumer_warp_count * self.tile.token_count // FRAGMENT_TOKENS
        return round_up(round_up(fragment_count, self.split_k) * FRAGMENT_BYTES, SHARED_ALIGNMENT)

    def count_clusters(self, problem: Problem, properties: DeviceProperties) -> int:
        """With split-K there is a cluster per tile. Otherwise blocks are persistent, and loop over the tiles."""
        tile_count = problem.count_tiles(self.tile)
        return tile_count if self.split_k > 1 else minimum(tile_count, properties.sm_count * self.tile.blocks_per_sm)

    def get_shared_layout(self, problem: Problem) -> tuple[int, int]:
        """The offset of the epilogue buffer, and the total bytes of shared memory."""
        stages_end = round_up(BARRIER_BYTES + self.stage_count * problem.get_stage_bytes(self.tile), SHARED_ALIGNMENT)
        epilogue_offset = BARRIER_BYTES if self.epilogue_aliases_stages else stages_end
        return epilogue_offset, max(stages_end, epilogue_offset + self.get_epilogue_bytes(problem))
