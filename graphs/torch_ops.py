"""embed and repeat_kv in a PyTorch model, with autograd: python -m graphs.torch_ops"""

import torch

import cudrv.torch
from graphs.common import check_result


def main() -> None:
    torch.manual_seed(0)
    ids = torch.randint(100, (3, 50), device="cuda")
    wte, wpe = (torch.nn.Parameter(torch.randn(row_count, 128, device="cuda")) for row_count in (100, 64))

    def split_heads(hidden: torch.Tensor) -> torch.Tensor:
        return hidden.view(3, 50, 2, 64).transpose(1, 2)

    actual = cudrv.torch.repeat_kv(split_heads(cudrv.torch.embed(ids, wte, wpe)), 8)
    expected = split_heads(wte[ids] + wpe[:50]).repeat_interleave(4, dim=1)
    check_result(torch.equal(actual, expected), "forward")
    gradients = (torch.autograd.grad(out.square().sum() + out.sum(), (wte, wpe)) for out in (actual, expected))
    check_result(all(torch.allclose(a, b, atol=1e-3) for a, b in zip(*gradients, strict=True)), "backward")


if __name__ == "__main__":
    main()
