"""The family's ops, export samples and kernel variants."""

import itertools

import numpy as np

from cudrv.core.plan import DeviceProperties, Variant
from cudrv.ops.common.family import BOOLEANS, Family, get_launched_variants, make_placeholder
from cudrv.ops.copy.api import copy_array
from cudrv.runtime.dry_run import DryRun

ELEMENT_TYPES = "int8", "int16", "int32", "int64"


def list_variants() -> set[Variant]:
    stream = DryRun(DeviceProperties())
    for source_type, out_type, aligned in itertools.product(ELEMENT_TYPES, ELEMENT_TYPES, BOOLEANS):
        source = make_placeholder(stream, (64, 64), np.dtype(source_type), aligned)
        copy_array(source, dtype=out_type, stream=stream)
        copy_array(source.transpose(), dtype=out_type, stream=stream)
    return get_launched_variants(stream)


FAMILY = Family(
    name="copy",
    ops=(copy_array,),
    export_samples={"cast": "copy_array source=float32:2048x4096 dtype=bfloat16"},
    list_variants=list_variants,
)
