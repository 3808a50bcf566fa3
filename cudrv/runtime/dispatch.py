"""The path of every op: operands to a plan, and the plan to launches."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cudrv.core.array_spec import ArraySpec
from cudrv.core.plan_builder import Planner
from cudrv.runtime import foreign, pytorch
from cudrv.runtime.array import DeviceArray
from cudrv.runtime.call_key import CallKey, describe_operands, make_cache_key
from cudrv.runtime.creation import allocate_array, get_constant, release_dropped_arrays
from cudrv.runtime.dry_run import DryRun
from cudrv.runtime.launch import PackedLaunch, launch_kernels, pack_launches
from cudrv.runtime.memory import allocate
from cudrv.runtime.overlap import check_no_overlap
from cudrv.runtime.plan_cache import BoundPlan, bound_plans, build_plan, get_bound_plan, plan_trees
from cudrv.runtime.protocols import Operand, StreamLike
from cudrv.runtime.scope import StreamScope
from cudrv.runtime.signature import ArraySignature
from cudrv.runtime.streams import list_stream_states, resolve_stream

type Operands = Mapping[str, Operand | None]


class TensorStream(NamedTuple):
    """PyTorch's current stream, on which results and workspaces are tensors from `allocate_tensor`."""

    handle: int
    device_index: int
    allocate_tensor: Callable[[ArraySpec], Any]

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@dataclasses.dataclass(slots=True)
class _BoundCall:
    """A call's plan and given operands. `launches` is None if each call allocates, and so has other addresses."""

    bound_plan: BoundPlan
    addresses: list[int]
    tensor_outputs: list[str]
    launches: list[PackedLaunch] | None = None


def dispatch_op(planner: Planner, stream: StreamLike, operands: Operands, *options: Any) -> tuple[Any, dict[str, Any]]:
    """Queues an op, and returns its plan's layout and the allocated operands. An operand of None is not given."""
    if "torch._dynamo" in sys.modules and pytorch.is_traced():
        return pytorch.disable_tracing(dispatch_op)(planner, stream, operands, *options)
    if type(stream) is DryRun:
        return _record_step(planner, stream, operands, options)

    state, is_capturing = resolved = resolve_stream(stream)
    try:
        key = None if is_capturing else make_cache_key(planner, state, operands, options)
        call = state.launch_cache.get(key)
    except (AttributeError, RuntimeError, TypeError):  # an invalid argument, which is named below
        key = call = None
    if call is not None and call.launches is not None:
        # No context need be current: a launch takes it from the stream.
        status_words = state.context.status_words
        if status_words.clear_pages != status_words.pages:
            status_words.raise_pending(state.id)
        try:
            launch_kernels(call.launches)
            state.timeline.record(state.typed_handle)
        except BaseException:
            state.timeline.record(state.typed_handle)
            raise
        if call.tensor_outputs:
            _increment_versions(operands, call.tensor_outputs)
        return call.bound_plan.layout, {}

    # Spelled out, since the guard of a `with` statement is a measurable part of a call.
    scope = StreamScope(stream, resolved)
    try:
        scope.__enter__()
        release_dropped_arrays(scope)
        is_new_call = call is None
        call = call or _bind_call(planner, operands, options, key, scope)
        bound_plan = call.bound_plan
        addresses = call.addresses.copy()
        allocated = _allocate_operands(bound_plan, addresses, stream, scope)
        addresses.append((scope.capture or state).status.address)
        launches = pack_launches(bound_plan, state, addresses)
        if is_new_call and key is not None and bound_plan.is_repeated:
            call.launches = None if allocated else launches
            state.launch_cache.store(key, call)
        if not is_capturing:
            scope.context.status_words.raise_pending(state.id)
        launch_kernels(launches)
        scope.finish(True)
    except BaseException:
        scope.finish(False)
        raise
    if call.tensor_outputs:
        _increment_versions(operands, call.tensor_outputs)
    return bound_plan.layout, allocated


def clear_plan_cache() -> None:
    """For code that changes how plans are made."""
    bound_plans.clear()
    plan_trees.clear()
    for state in list_stream_states():
        state.launch_cache.clear()


def _record_step(
    planner: Planner, dry_run: DryRun, operands: Operands, options: tuple[Any, ...]
) -> tuple[Any, dict[str, Any]]:
    given = {name: dry_run.get_operand_signature(name, value) for name, value in operands.items() if value is not None}
    plan = dry_run.make_plan(functools.partial(build_plan, planner, dry_run.properties), given, options)
    allocated = {name: dry_run.make_placeholder(spec) for name, spec in plan.operands.items() if name not in given}
    dry_run.record_step(planner.__name__.removeprefix("plan_"), plan, {**operands, **allocated})
    return plan.layout, allocated


def _bind_call(
    planner: Planner, operands: Operands, options: tuple[Any, ...], key: CallKey | None, scope: StreamScope
) -> _BoundCall:
    descriptions = key and describe_operands(key, operands, scope.context.device_id)
    signatures, addresses = descriptions or _import_operands(operands, scope)
    bound_plan = get_bound_plan(planner, scope.context.properties, signatures, options)
    written = bound_plan.plan.written
    if signatures.keys().isdisjoint(written):
        return _BoundCall(bound_plan, addresses, [])
    given_outputs = [name for name in written if name in signatures]
    check_no_overlap(signatures, addresses, given_outputs)
    return _BoundCall(bound_plan, addresses, [name for name in given_outputs if _is_tensor_backed(operands[name])])


def _import_operands(operands: Operands, scope: StreamScope) -> tuple[dict[str, ArraySignature], list[int]]:
    """Checks, orders and retains each operand that is given, and returns their signatures and addresses."""
    signatures = {}
    addresses = []
    for name, value in operands.items():
        if type(value) is DeviceArray:
            value.record_stream(scope, name)
            signatures[name] = value.signature
            addresses.append(value.ptr)
        elif value is not None:
            array = foreign.import_array(name, value, scope)
            if not foreign.follows_library_order(array, scope):
                foreign.retain_array(array, scope)
            signatures[name] = array.signature
            addresses.append(array.address)
    return signatures, addresses


def _is_tensor_backed(value: object) -> bool:
    return value.owner.tensor is not None if type(value) is DeviceArray else pytorch.is_tensor(value)


def _allocate_operands(
    bound_plan: BoundPlan, addresses: list[int], stream: StreamLike, scope: StreamScope
) -> dict[str, Any]:
    """Appends their addresses. The results share one allocation."""
    allocated: dict[str, Any] = {}
    allocate_tensor = stream.allocate_tensor if type(stream) is TensorStream else None
    if bound_plan.result_bytes and allocate_tensor is None:
        result_address, result_allocation = allocate(bound_plan.result_bytes, scope)
    for name, signature, offset in bound_plan.missing_operands:
        if name in bound_plan.constants:
            array = get_constant(bound_plan.constants[name], scope)
        elif allocate_tensor is not None:
            allocated[name] = tensor = allocate_tensor(signature.spec)
            addresses.append(tensor.data_ptr())
            continue
        elif offset is None:
            array = allocate_array(signature, scope)
        else:
            array = DeviceArray(result_address + offset, signature, scope.context, result_allocation)
        allocated[name] = array
        addresses.append(array.ptr)
    return allocated


def _increment_versions(operands: Operands, names: list[str]) -> None:
    tensors: list[Any] = []
    for name in names:
        value = operands[name]
        if type(value) is not DeviceArray:
            tensors.append(value)
        elif value.owner.tensor is not None:
            tensors.append(value.owner.tensor)
    pytorch.increment_versions(tensors)
