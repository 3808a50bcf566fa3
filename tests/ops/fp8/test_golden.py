"""The reference and the kernels against Transformer Engine (d0067d0), whose output on an H100 is kept as digests."""

import hashlib
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from cudrv import reference
from cudrv.core.dtypes import BF16, E5M2, F32
from tests.helpers import to_bits
from tests.ops.fp8.helpers import check_against_reference

DATA = Path(__file__).parents[2] / "data"
DIGESTS = json.loads((DATA / "transformer_engine_digests.json").read_text())
INPUTS = {name: raw.view(BF16) for name, raw in np.load(DATA / "transformer_engine_inputs.npz").items()}
SIZES = [128, 0, 256, 128]
OPTIONS = {"e4m3": {}, "e4m3_pow2": {"pow2_scales": True}, "e5m2": {"dtype": E5M2}, "e4m3_eps": {"epsilon": 1e-4}}
CASES = [
    (source, variant, block)
    for source in DIGESTS
    for variant in OPTIONS
    for block in ("1d", "2d")
    if f"{variant}_{block}_rowwise_data" in DIGESTS[source]
]


def compute_digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


def saturate_infinities(result, x, nan_bits, maximum):
    """Undoes the one difference in the values: an infinity is NaN here, and saturates in Transformer Engine."""
    with np.errstate(invalid="ignore"):
        float_type = x.astype(F32)
    infinite = np.isinf(float_type)
    assert (to_bits(result)[infinite] == nan_bits).all()
    result[infinite] = np.sign(float_type[infinite]) * float(maximum)


def test_every_recorded_buffer_has_a_case():
    assert 4 * len(CASES) + 2 + 3 == sum(map(len, DIGESTS.values()))


@pytest.mark.parametrize(("source", "variant", "block"), CASES)
def test_reference_quantizes_as_transformer_engine(source, variant, block):
    x = INPUTS[source]
    q = reference.group_quantize(x, SIZES, block=block, columnwise=True, dbias=True, **OPTIONS[variant])
    for group in q.split():
        for codes in (group.rowwise, group.columnwise.T):
            saturate_infinities(codes, x[group.start :][: group.size], 0x7F, ml_dtypes.finfo(codes.dtype).max)
    for direction in ("rowwise", "columnwise"):
        assert compute_digest(q.get_buffer(direction)) == DIGESTS[source][f"{variant}_{block}_{direction}_data"]
        assert (
            compute_digest(q.get_buffer(f"{direction}_scale_inv"))
            == DIGESTS[source][f"{variant}_{block}_{direction}_scale_inv"]
        )
    assert compute_digest(q.dbias) == DIGESTS[source]["dbias_bf16_bits"]


@pytest.mark.parametrize(("block", "direction"), [("1d", "rowwise"), ("1d", "columnwise"), ("2d", "rowwise")])
def test_reference_dequantizes_as_transformer_engine(block, direction):
    x = INPUTS["edge"][:, :256]
    y = reference.group_dequantize(
        reference.group_quantize(x, SIZES, block=block, columnwise=True), direction=direction
    )
    saturate_infinities(y, x, 0x7FFF, 448)
    assert compute_digest(y) == DIGESTS["edge"][f"e4m3_{block}_{direction}_dequant_bf16_bits"]


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "variant", "block"), CASES)
def test_kernels_equal_the_reference_on_the_recorded_inputs(stream, source, variant, block):
    check_against_reference(stream, INPUTS[source], SIZES, block=block, columnwise=True, **OPTIONS[variant])
