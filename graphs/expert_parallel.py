"""An expert-parallel layer, forward and backward: torchrun --nproc-per-node 2 -m graphs.expert_parallel

Each rank has some of the tokens and some of the experts. A token goes once to each rank that has one of its experts,
and the partial results come back. The ranks use NCCL, or gloo if they have to share a GPU.
"""

import os
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

import cudrv.torch
from graphs.common import check_result, compute_relative_error

TOKENS_PER_RANK, TOP_K, EXPERTS_PER_RANK, HIDDEN_SIZE, INTERMEDIATE_SIZE = 200, 2, 4, 256, 128
# Each rank rounds its partial sum to bfloat16, and a rank's token count may select another kernel configuration.
MAX_ROW_ERROR = 0.02


class AllToAll(torch.autograd.Function):  # type: ignore[misc]
    """Sends `send_counts[rank]` consecutive rows to each rank. The gradients go the opposite way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> Tensor:
        ctx.reverse_counts = receive_counts, send_counts
        # gloo exchanges host memory.
        source = rows.contiguous() if distributed.get_backend() == "nccl" else rows.cpu().contiguous()
        received = source.new_empty(sum(receive_counts), *rows.shape[1:])
        distributed.all_to_all_single(received, source, receive_counts, send_counts)
        return received.to(rows.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return AllToAll.apply(grad, *ctx.reverse_counts), None, None


def apply_experts(experts: cudrv.torch.MoeExperts, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
    """The whole layer for this rank's tokens. `expert_ids` are global, and `experts` drops those of other ranks."""
    world_size = distributed.get_world_size()
    ranks = torch.arange(world_size, device=x.device)
    is_sent = (expert_ids // EXPERTS_PER_RANK == ranks[:, None, None]).any(dim=2)
    _, sent_tokens = is_sent.nonzero(as_tuple=True)
    counts = is_sent.sum(dim=1)
    send_counts = counts.tolist()
    receive_counts = AllToAll.apply(counts, [1] * world_size, [1] * world_size).tolist()

    inputs = x, expert_ids, routing_weights
    received = [AllToAll.apply(tensor[sent_tokens], send_counts, receive_counts) for tensor in inputs]
    partial_sums = AllToAll.apply(experts(*received), receive_counts, send_counts)
    total = torch.zeros_like(x, dtype=torch.float32).index_add(0, sent_tokens, partial_sums.float())
    return total.to(x.dtype)


def compare_with_one_rank(device: torch.device) -> None:
    """Every rank builds the same whole layer and batch, and checks its own part against them."""
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    token_count, expert_count = world_size * TOKENS_PER_RANK, world_size * EXPERTS_PER_RANK
    torch.manual_seed(0)
    all_experts = cudrv.torch.MoeExperts(expert_count, HIDDEN_SIZE, INTERMEDIATE_SIZE).to(device)
    x, grad_y = torch.randn(2, token_count, HIDDEN_SIZE).to(device, torch.bfloat16)
    routing_weights, expert_ids = torch.randn(token_count, expert_count).to(device).softmax(dim=1).topk(TOP_K)
    inputs = x.requires_grad_(), routing_weights.requires_grad_()
    expected_y = all_experts(x, expert_ids, routing_weights)
    expected_grads = torch.autograd.grad(expected_y, [*inputs, *all_experts.parameters()], grad_y)

    tokens = slice(rank * TOKENS_PER_RANK, (rank + 1) * TOKENS_PER_RANK)
    local_ids = slice(rank * EXPERTS_PER_RANK, (rank + 1) * EXPERTS_PER_RANK)
    experts = cudrv.torch.MoeExperts(
        EXPERTS_PER_RANK, HIDDEN_SIZE, INTERMEDIATE_SIZE, expert_offset=local_ids.start, device=device
    )
    experts.load_state_dict({name: weight[local_ids] for name, weight in all_experts.state_dict().items()})
    local_inputs = x[tokens], routing_weights[tokens]
    y = apply_experts(experts, local_inputs[0], expert_ids[tokens], local_inputs[1])
    grads = torch.autograd.grad(y, [*local_inputs, *experts.parameters()], grad_y[tokens])

    comparisons = {
        "output": (y, expected_y[tokens]),
        "gradient of x": (grads[0], expected_grads[0][tokens]),
        "gradient of routing_weights": (grads[1].T, expected_grads[1][tokens].T),
        "gradient of gate_up": (grads[2], expected_grads[2][local_ids]),
        "gradient of down": (grads[3], expected_grads[3][local_ids]),
    }
    for name, tensors in comparisons.items():
        error = compute_relative_error(*(tensor.detach().float().cpu().numpy() for tensor in tensors))
        check_result(error <= MAX_ROW_ERROR, f"rank {rank} on {device}, {name}, error {error:.2%}")


def main() -> None:
    cudrv.require_gpu()
    gpu_count = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpu_count)
    torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpu_count else "gloo")
    try:
        compare_with_one_rank(device)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
