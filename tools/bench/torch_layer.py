"""The expert layer on PyTorch's bfloat16 grouped GEMM. Import it lazily: PyTorch may not be installed."""

from collections.abc import Callable
from typing import Any

import torch


def run_forward(x: Any, expert_ids: Any, routing_weights: Any, gate_up: Any, down: Any) -> Any:
    """It never synchronizes, so a graph can capture it."""
    token_count, top_k = expert_ids.shape
    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    experts = torch.arange(len(gate_up), dtype=sorted_ids.dtype, device=x.device)
    offsets = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    destinations = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    gate, up = torch._grouped_mm(x.index_select(0, order // top_k), gate_up.mT, offsets).chunk(2, dim=1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, offsets)
    slots = rows.index_select(0, destinations).view(token_count, top_k, -1)
    return (slots * routing_weights.to(x.dtype)[..., None]).sum(1)


def compute_gradients(forward: Callable[..., Any], grad_y: Any, x: Any, expert_ids: Any, *weights: Any) -> Any:
    """Runs `forward`, which takes the arguments of `run_forward`, and its backward pass."""
    x, *leaves = (tensor.detach().requires_grad_() for tensor in (x, *weights))
    return torch.autograd.grad(forward(x, expert_ids, *leaves), (x, *leaves), grad_y)


def count_saved_bytes(x: Any, expert_ids: Any, routing_weights: Any, gate_up: Any, down: Any) -> int:
    """The bytes of the distinct storages that autograd saves in `run_forward`, except for the two weights."""
    storages = {}

    def record_storage(tensor: Any) -> Any:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        compute_gradients(run_forward, torch.ones_like(x), x, expert_ids, routing_weights, gate_up, down)
    weight_addresses = {weight.untyped_storage().data_ptr() for weight in (gate_up, down)}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weight_addresses)
