"""Inputs for the routing tests."""

import numpy as np

from cudrv.core.dtypes import I32


def make_random_ids(rng, tokens, k, experts, dtype=I32):
    """A skewed distribution of expert ids, including -1."""
    return rng.choice(np.arange(-1, experts), (tokens, k), p=rng.dirichlet(np.full(experts + 1, 0.5))).astype(dtype)
