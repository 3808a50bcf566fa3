"""The projection's tiles and cost constants. `python -m tools.tune fit` regenerates this file."""

from cudrv.ops.gguf.cost_model import CostModel, MainloopCost
from cudrv.ops.gguf.kernel_config import Tile

# Tile(token_count, warpgroup_count, chunks_per_stage, blocks_per_sm, register_limits). Rounding the weights is faster
# only in wide tiles, which have many accumulators to scale.
COST_MODEL = CostModel(
    bytes_per_ns=4300,
    launch_ns=900,
    store_ns=4.9,
    reduction_ns=7.7,
    cluster_ns=710,
    prefetch_stall_ns=285,
    default_tiles={
        Tile(8, 1, 2, 4): MainloopCost(78, 49),
        Tile(8, 1, 4, 3): MainloopCost(133, 22),
        Tile(16, 1, 2, 4): MainloopCost(93, 54),
        Tile(16, 1, 4, 3): MainloopCost(127, 38),
        Tile(32, 1, 2, 4): MainloopCost(143, 70),
        Tile(32, 1, 4, 3): MainloopCost(174, 50),
        Tile(48, 1, 2, 4): MainloopCost(180, 83),
        Tile(48, 1, 3, 3): MainloopCost(213, 57),
        Tile(48, 1, 4, 2): MainloopCost(171, 58),
        Tile(64, 1, 3, 2): MainloopCost(206, 64),
        Tile(80, 1, 1, 3, rounds_weights=True): MainloopCost(212, 98),
        Tile(80, 2, 1, 2, rounds_weights=True): MainloopCost(108, 272),
        Tile(96, 1, 1, 3, rounds_weights=True): MainloopCost(240, 108),
        Tile(96, 1, 2, 2, rounds_weights=True): MainloopCost(226, 91),
        Tile(128, 1, 1, 2, rounds_weights=True): MainloopCost(199, 127),
        Tile(128, 2, 2, 1, rounds_weights=True): MainloopCost(429),
        Tile(128, 3, 1, 1, (152, 56), rounds_weights=True): MainloopCost(612),
        Tile(160, 2, 2, 1, (232, 40), rounds_weights=True): MainloopCost(471),
        Tile(192, 2, 1, 1, (232, 40), rounds_weights=True): MainloopCost(537),
        Tile(224, 2, 1, 1, (232, 40), rounds_weights=True): MainloopCost(568),
        Tile(256, 2, 1, 1, (232, 40), rounds_weights=True): MainloopCost(615),
    },
    exact_tiles={
        Tile(8, 1, 2, 2): MainloopCost(149, 70),
        Tile(8, 2, 2, 2): MainloopCost(118, 159),
        Tile(16, 1, 2, 2): MainloopCost(144, 101),
        Tile(16, 2, 2, 2): MainloopCost(152, 176),
        Tile(32, 1, 2, 2): MainloopCost(145, 136),
        Tile(32, 2, 2, 2): MainloopCost(183, 224),
        Tile(64, 2, 1, 1): MainloopCost(705),
        Tile(64, 3, 1, 1): MainloopCost(900),
        Tile(64, 4, 1, 1, (104, 64)): MainloopCost(1128),
    },
)
