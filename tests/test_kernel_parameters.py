"""Renaming, dropping or reordering a kernel's parameter field, in CUDA or in the plan, fails without a GPU."""

import re
import sys
from collections.abc import Mapping

import pytest

from cudrv import timing
from cudrv.core import parameters
from cudrv.core.kernel_source import KERNEL_DIRECTORY, read_kernel_source
from cudrv.core.parameters import build_parameters, get_parameter_layout
from cudrv.core.plan import DeviceProperties
from cudrv.export.command import SAMPLES, call_ops
from cudrv.ops.registry import FAMILIES
from cudrv.runtime.dispatch import clear_plan_cache
from cudrv.runtime.dry_run import DryRun

KERNELS = sorted(path.stem for path in KERNEL_DIRECTORY.glob("*/*.cu"))
MUTATIONS = "rename", "drop", "reorder"


@pytest.fixture(scope="module")
def recording():
    """Plans what the families declare. Returns the launches, and each `build_parameters` call with its result."""
    calls = []
    dry_runs = []
    initialize_dry_run = DryRun.__init__

    def record_call(kernel, /, **values):
        struct = build_parameters(kernel, **values)
        calls.append((kernel, values, struct))
        return struct

    def record_dry_run(dry_run, *arguments, **options):
        initialize_dry_run(dry_run, *arguments, **options)
        dry_runs.append(dry_run)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(DryRun, "__init__", record_dry_run)
        for name, module in list(sys.modules.items()):
            if name.startswith("cudrv.") and vars(module).get("build_parameters") is build_parameters:
                monkeypatch.setattr(module, "build_parameters", record_call)
        clear_plan_cache()
        for family in FAMILIES:
            list(family.list_variants())
        for sample in SAMPLES.values():
            call_ops(sample.split(), DryRun(DeviceProperties()))
        launches = list(timing.plan_streaming(None, *timing.STREAM_MIXES[0], 1))
    launches += [launch for dry_run in dry_runs for _, plan in dry_run.steps for launch in plan.launches]
    return launches, calls


@pytest.fixture
def planned_values(recording, kernel):
    """The field values that a plan passes for `kernel`."""
    _, calls = recording
    return next(values for called_kernel, values, _ in calls if called_kernel == kernel)


def mutate_list(items, index, mutation, renamed_item):
    """Returns a copy of `items` with the one at `index` renamed, dropped, or swapped with the one before it."""
    mutated = list(items)
    if mutation == "rename":
        mutated[index] = renamed_item
    elif mutation == "drop":
        del mutated[index]
    else:
        mutated[index - 1], mutated[index] = items[index], items[index - 1]
    return mutated


def mutate_values(values, mutation):
    """Yields a mutated copy of `values` for each field, including those of nested structs."""
    items = list(values.items())
    for index, (name, value) in enumerate(items):
        if mutation != "reorder" or index > 0:
            yield dict(mutate_list(items, index, mutation, (f"renamed_{name}", value)))
        if isinstance(value, Mapping):
            yield from ({**values, name: mutated} for mutated in mutate_values(value, mutation))


def mutate_source(source, layout, mutation):
    """Yields a mutated copy of `source` for each field of `layout`, including those of nested structs."""
    if layout.members is None:
        return
    for _, member in layout.members.values():
        yield from mutate_source(source, member, mutation)
    if layout.name.endswith("]"):
        return
    prefix, opening, body = source.partition(f"struct {layout.name} {{")
    *declarations, suffix = body.split(";", len(layout.members))
    for index, name in enumerate(layout.members):
        if mutation != "reorder" or index > 0:
            renamed = re.sub(rf"\b{name}\b", f"renamed_{name}", declarations[index])
            yield prefix + opening + ";".join([*mutate_list(declarations, index, mutation, renamed), suffix])


def list_field_names(struct):
    return tuple((field.name, field.offset) for field in struct.fields)


def test_every_kernel_is_launched_with_the_struct_built_for_it(recording):
    launches, calls = recording
    # A joined plan holds copies of the structs.
    kernels_by_struct = {list_field_names(struct): kernel for kernel, _, struct in calls}
    assert sorted({launch.variant.kernel for launch in launches}) == KERNELS
    for launch in launches:
        (struct,) = launch.arguments
        assert get_parameter_layout(kernels_by_struct[list_field_names(struct)]) == get_parameter_layout(
            launch.variant.kernel
        )


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_field_mutated_in_the_plan_is_rejected(kernel, mutation, planned_values):
    mutants = list(mutate_values(planned_values, mutation))
    assert mutants
    for values in mutants:
        with pytest.raises(LookupError, match="has the fields"):
            build_parameters(kernel, **values)


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_field_mutated_in_the_cuda_source_is_rejected(monkeypatch, kernel, mutation, planned_values):
    original_source = re.sub(r"//.*", "", read_kernel_source(kernel))
    mutants = list(mutate_source(original_source, get_parameter_layout(kernel), mutation))
    assert mutants

    def build_from_source(source):
        monkeypatch.setattr(parameters, "read_kernel_source", lambda _: source)
        return build_parameters(kernel, **planned_values)

    # Without its cache, no mutated layout can reach another test.
    monkeypatch.setattr(parameters, "get_parameter_layout", get_parameter_layout.__wrapped__)
    build_from_source(original_source)
    for source in mutants:
        with pytest.raises(LookupError, match="has the fields"):
            build_from_source(source)
