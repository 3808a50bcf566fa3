"""The ops on PyTorch tensors, with autograd and torch.compile. docs/pytorch.md has the details."""

import importlib
from typing import TYPE_CHECKING

from cudrv.ops.registry import FAMILIES

if TYPE_CHECKING:
    from cudrv.torch.attention import *  # noqa: F403
    from cudrv.torch.copy import *  # noqa: F403
    from cudrv.torch.embedding import *  # noqa: F403
    from cudrv.torch.fp8 import *  # noqa: F403
    from cudrv.torch.gemm import *  # noqa: F403
    from cudrv.torch.gguf import *  # noqa: F403
    from cudrv.torch.moe import *  # noqa: F403
else:
    _modules = [importlib.import_module(f"{__name__}.{family.name}") for family in FAMILIES]
    _exports = {name: getattr(module, name) for module in _modules for name in module.__all__}
    globals().update(_exports)
    __all__ = sorted(_exports)
