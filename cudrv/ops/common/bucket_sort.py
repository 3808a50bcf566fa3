"""The launch geometry of kernels_cu/common/bucket_sort.cuh, the stable counting sort."""

from typing import NamedTuple

from cudrv.core.arithmetic import ceil_div, round_up
from cudrv.core.kernel_source import read_constant
from cudrv.core.plan import Launch, Pointer, Struct, Variant
from cudrv.core.symbolic import maximum

THREADS = read_constant("common/bucket_sort.cuh", "kSortThreads")
TILE_ITEMS = THREADS * read_constant("common/bucket_sort.cuh", "kSortItemsPerThread")
MAX_BUCKETS = THREADS
# Every block of the scatter launch reads every block's histogram.
MAX_BLOCKS = 128


class BucketSort(NamedTuple):
    """A sort of `item_count` items into `bucket_count` buckets, at most MAX_BUCKETS."""

    item_count: int
    bucket_count: int

    @property
    def items_per_block(self) -> int:
        return round_up(ceil_div(maximum(self.item_count, 1), MAX_BLOCKS), TILE_ITEMS)

    @property
    def block_count(self) -> int:
        return ceil_div(maximum(self.item_count, 1), self.items_per_block)

    @property
    def histogram_bytes(self) -> int:
        """The workspace for a 32-bit count per block and bucket. A single block needs none."""
        return 4 * self.block_count * self.bucket_count if self.block_count > 1 else 0

    def make_fields(self, histograms: Pointer | None) -> dict[str, object]:
        """The fields of BucketSortParameters. `histograms` points to `histogram_bytes` of workspace."""
        return {
            "histograms": histograms,
            "item_count": self.item_count,
            "items_per_block": self.items_per_block,
            "bucket_count": self.bucket_count,
        }

    def make_launches(self, kernel: str, parameters: Struct) -> list[Launch]:
        """The counting launch (COUNTS=1), unless there is a single block, and then the scatter launch (COUNTS=0)."""
        grid, block = (self.block_count,), (THREADS,)
        shared_bytes = 2 * (THREADS // 32) * self.bucket_count  # a 16-bit count per warp and bucket
        counting = Launch(Variant.from_defines(kernel, COUNTS=True), grid, block, (parameters,))
        scatter = Launch(Variant.from_defines(kernel, COUNTS=False), grid, block, (parameters,), shared_bytes)
        return [counting, scatter] if self.block_count > 1 else [scatter]
