"""Runs an exported bundle from Python, with no compiler."""

import os
from pathlib import Path
from typing import cast

import numpy as np

from cudrv.core.array_spec import ArraySpec
from cudrv.core.errors import BundleError
from cudrv.core.plan import Launch, Plan, substitute_variables
from cudrv.core.plan_builder import PlanBuilder, get_storage_types, with_variable_options
from cudrv.core.validation import to_count, to_dtype
from cudrv.core.variable_plan import VariablePlan, list_counts, list_size_classes
from cudrv.export import manifest
from cudrv.export.decode import decode_step
from cudrv.export.storage import read_bundle
from cudrv.runtime.dispatch import dispatch_op
from cudrv.runtime.graph import synchronize
from cudrv.runtime.protocols import Operand, StreamLike
from cudrv.runtime.pytorch import exclude_from_tracing
from cudrv.runtime.scope import StreamScope


class _LoadedStep:
    """`plans` has the plan of the size class of each token count."""

    def __init__(self, plan: Plan) -> None:
        self.is_variable = isinstance(plan, VariablePlan)
        self.plans = np.empty(list_counts(plan).size, object)
        for counts, _, launches, _ in list_size_classes(plan):
            self.plans[counts] = Plan(
                launches, plan.operands, plan.written, plan.accumulated, plan.constants, plan.waits
            )

    def get_operand_specs(self, token_count: int) -> dict[str, ArraySpec]:
        specs: dict[str, ArraySpec] = self.plans[token_count].variable_operands
        return substitute_variables(specs, [token_count])


class Bundle:
    """The steps of an exported bundle, as `load_bundle` returns them.

    Attributes:
        manifest: The parsed manifest.json.
    """

    def __init__(self, fields: manifest.Json, files: dict[str, bytes]) -> None:
        self.manifest = fields
        self._steps = {step["name"]: _LoadedStep(decode_step(step, files)) for step in fields["steps"]}

    @property
    def steps(self) -> dict[str, dict[str, ArraySpec]]:
        """For each step, the shape, type and strides of each operand that `run` takes, at the maximum token count."""
        return {name: step.get_operand_specs(len(step.plans) - 1) for name, step in self._steps.items()}

    def get_operand_specs(self, step: str, token_count: int | None = None) -> dict[str, ArraySpec]:
        """Computes the operands that `run` takes. Needs no GPU.

        Args:
            step: A key of `steps`.
            token_count: As in `run`.

        Returns:
            The shape, type and strides of each operand, by name.

        Raises:
            ValueError: `step` is unknown, or `token_count` is out of range.
            TypeError: `token_count` is missing, or the step takes none.
        """
        token_count = self._check_call(step, token_count)
        return self._steps[step].get_operand_specs(token_count)

    @exclude_from_tracing
    def run(
        self, step: str, /, *, token_count: int | None = None, stream: StreamLike, **operands: Operand
    ) -> dict[str, Operand]:
        """Enqueues one step.

        Args:
            step: A key of `steps`.
            token_count: From 0 to the export's `max_token_count`, for a step that depends on it. Otherwise None.
            stream: The stream to launch on.
            **operands: Arrays with exactly the shapes, dtypes and strides that `get_operand_specs` gives. Contiguous
                outputs and the workspace are allocated if omitted.

        Returns:
            Every operand that the step writes, by name.

        Raises:
            ValueError: `step` is unknown, `token_count` is out of range, an operand's shape, strides or alignment
                differs, the step's clusters are too large for the stream's context, or the step synchronizes and
                `stream` is capturing.
            TypeError: An operand is missing, unknown or of another dtype, `token_count` is missing, or the step takes
                none.
        """
        token_count = self._check_call(step, token_count)
        plan = self._steps[step].plans[token_count]
        if plan.waits:
            with StreamScope(stream) as scope:
                scope.check_not_capturing(f"running {step}")
        arrays = operands | dispatch_op(plan_step, stream, operands, plan, tuple(operands), token_count)[1]
        if plan.waits:
            synchronize(stream)
        return {name: arrays[name] for name in plan.written}

    def _check_call(self, step: str, token_count: int | None) -> int:
        """Returns the token count, which is 0 for a fixed step."""
        if step not in self._steps:
            raise ValueError(f"step is {step!r}; the bundle has {', '.join(map(repr, self._steps))}")
        loaded_step = self._steps[step]
        if loaded_step.is_variable:
            return int(to_count("token_count", cast(int, token_count), len(loaded_step.plans) - 1, minimum=0))
        if token_count is not None:
            raise TypeError(f"token_count is {token_count!r}; the step {step!r} has fixed shapes, and takes none")
        return 0


def load_bundle(folder: str | os.PathLike[str]) -> Bundle:
    """Reads and verifies a bundle. Needs no GPU until a step runs, and never loads NVRTC.

    Args:
        folder: The bundle's directory, which holds manifest.json. It may be read-only.

    Returns:
        The bundle, in memory. Later changes to the directory do not affect it.

    Raises:
        BundleError: A file is missing or corrupt, the format is unknown, or a step is invalid.
    """
    fields, files = read_bundle(Path(folder))
    try:
        return Bundle(fields, files)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise BundleError(f"{Path(folder, manifest.FILE_NAME)} has an invalid step: {error!r}") from error


@with_variable_options("token_count")
def plan_step(builder: PlanBuilder, plan: Plan, operand_names: tuple[str, ...], token_count: int) -> tuple[Launch, ...]:
    """The planner of a loaded step: checks the call against the stored `plan`, and returns that plan's launches."""
    plan = substitute_variables(plan, [token_count])
    cluster_size = max((launch.cluster for launch in plan.launches), default=1)
    supported_size = builder.properties.max_cluster_size
    if cluster_size > supported_size:
        raise ValueError(
            f"the step launches clusters of {cluster_size} blocks, and the stream's context supports {supported_size}; "
            f"export the bundle with max_cluster_size={supported_size}"
        )
    expected_specs = plan.variable_operands
    for name in operand_names:
        if name not in expected_specs:
            raise TypeError(f"{name} is not an operand of this step; it takes {', '.join(expected_specs)}")
    for name, expected in expected_specs.items():
        can_allocate = expected.is_contiguous and name not in plan.accumulated
        if name in plan.written and (builder.has_operand(name) or can_allocate):
            builder.declare_written(name, expected._replace(aligned=True))
        _check_operand(name, builder.get_strided_input(name), expected)
    for name, values in plan.constants.items():
        builder.declare_constant(name, values)
    return plan.launches


def _check_operand(name: str, actual: ArraySpec, expected: ArraySpec) -> None:
    to_dtype(f"{name}.dtype", actual.dtype, get_storage_types(expected.dtype))
    if _normalize_geometry(actual) != _normalize_geometry(expected):
        raise ValueError(
            f"{name} has shape {actual.shape} and strides {actual.strides}; "
            f"the bundle was exported for {expected.shape} and {expected.strides}"
        )
    if expected.aligned and not actual.aligned:
        raise ValueError(f"{name} does not start on a 16-byte boundary; the bundle was exported for one that does")


def _normalize_geometry(spec: ArraySpec) -> tuple[tuple[int, ...], ...]:
    """The shape and strides, ignoring the strides of an empty array and of axes of length 1."""
    return (spec.shape, spec.with_rank(len(spec.shape)).strides) if spec.size else (spec.shape,)
