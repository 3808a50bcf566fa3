"""The names of the moe family."""

from cudrv.torch.combine import combine_rows, combine_rows_backward
from cudrv.torch.experts import MoeExperts
from cudrv.torch.layer import moe_backward, moe_forward, moe_forward_train
from cudrv.torch.routing import route

__all__ = [
    "MoeExperts",
    "combine_rows",
    "combine_rows_backward",
    "moe_backward",
    "moe_forward",
    "moe_forward_train",
    "route",
]
