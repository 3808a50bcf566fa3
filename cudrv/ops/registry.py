"""Every family of ops."""

from cudrv.ops.attention.variants import FAMILY as ATTENTION
from cudrv.ops.copy.variants import FAMILY as COPY
from cudrv.ops.embedding.variants import FAMILY as EMBEDDING
from cudrv.ops.fp8.variants import FAMILY as FP8
from cudrv.ops.gemm.variants import FAMILY as GEMM
from cudrv.ops.gguf.variants import FAMILY as GGUF
from cudrv.ops.moe.variants import FAMILY as MOE

FAMILIES = FP8, GEMM, MOE, GGUF, ATTENTION, EMBEDDING, COPY
