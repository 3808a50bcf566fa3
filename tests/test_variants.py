"""A sample of each kernel's variants compiles without defects. `make test-variants` checks all of them."""

import itertools

import pytest

from cudrv.core.kernel_source import KERNEL_DIRECTORY
from cudrv.core.parameters import get_parameter_layout
from tests.helpers import ROOT, run_python
from tools.variants import list_all_variants

pytest.importorskip("elftools")
from tools import check_variants


def sample_variants():
    """Returns each kernel's first and last variant in sorted order, which differ in most macros."""
    samples = set()
    for _, group in itertools.groupby(list_all_variants(), key=lambda variant: variant.kernel):
        variants = list(group)
        samples |= {variants[0], variants[-1]}
    return sorted(samples)


@pytest.mark.parametrize("variant", sample_variants(), ids=str)
def test_compiles_without_spills_or_warnings_and_takes_the_parsed_struct(variant):
    assert check_variants.list_defects(variant) == []


def test_every_kernel_has_a_variant():
    kernels = {path.stem for path in KERNEL_DIRECTORY.glob("*/*.cu")}
    assert {variant.kernel for variant in list_all_variants()} == kernels


def test_parameter_sizes_are_read_from_a_cubin_with_positional_parameters():
    cubin = (ROOT / "tests/data/format_1/0_fp8_quantize.cubin").read_bytes()
    sizes = check_variants.read_parameter_sizes(cubin, "fp8_quantize")
    assert (len(sizes), sizes[:4]) == (39, [128, 128, 8, 4])


def test_a_parameter_size_that_differs_from_the_cubin_is_a_defect(monkeypatch):
    variant = list_all_variants()[-1]
    layout = get_parameter_layout(variant.kernel)
    monkeypatch.setattr(check_variants, "get_parameter_layout", lambda _: layout._replace(size=layout.size + 8))
    (defect,) = check_variants.list_defects(variant)
    assert f"[{layout.size}] bytes; plans pass [{layout.size + 8}]" in defect


def test_the_command_checks_the_variants_that_match_a_pattern():
    result = run_python("-m", "tools.check_variants", "^stream_bytes")
    assert (result.returncode, result.stdout.endswith(" passed, 0 failed\n")) == (0, True), result.stderr
