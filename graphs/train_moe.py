"""Trains a small mixture-of-experts model in FP8 and in bfloat16, and compares the losses: python -m graphs.train_moe

The task is to predict the next byte of the language reference that ships with Python.
"""

import copy
import sys
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import cudrv.torch
from graphs.common import check_result, create_stream

STEP_COUNT, BATCH_SIZE, REPORT_INTERVAL = 200, 2048, 25
BYTE_VALUE_COUNT, CONTEXT_LENGTH = 256, 8
EXPERT_COUNT, TOP_K, HIDDEN_SIZE, INTERMEDIATE_SIZE = 8, 2, 256, 256
LEARNING_RATE, BALANCE_COEFFICIENT = 3e-3, 0.01
MAX_LOSS_DIFFERENCE = 0.02


class Bfloat16Experts(nn.Module):  # type: ignore[misc]
    """The same layer in plain PyTorch. Every expert runs on every token, which is simple at this size."""

    def __init__(self, experts: cudrv.torch.MoeExperts) -> None:
        super().__init__()
        self.gate_up = experts.gate_up
        self.down = experts.down

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        gate, up = (x @ self.gate_up.mT).chunk(2, dim=-1)
        rows = (nn.functional.silu(gate) * up) @ self.down.mT
        tokens = torch.arange(len(x), device=x.device)
        selected_rows = rows[expert_ids, tokens[:, None]]
        return (selected_rows * routing_weights[..., None]).sum(dim=1).to(x.dtype)


class BytePredictor(nn.Module):  # type: ignore[misc]
    """It has no residual connection, so all that it learns passes through the experts."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUE_COUNT, HIDDEN_SIZE // CONTEXT_LENGTH)
        self.router = nn.Linear(HIDDEN_SIZE, EXPERT_COUNT, bias=False)
        self.experts: nn.Module = cudrv.torch.MoeExperts(EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE)
        self.head = nn.Linear(HIDDEN_SIZE, BYTE_VALUE_COUNT)

    def forward(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the logits, and a loss that is lowest when the experts are used equally."""
        x = self.embedding(context).flatten(1)
        probabilities = self.router(x).softmax(dim=1)
        routing_weights, expert_ids = probabilities.topk(TOP_K)
        y = self.experts(x.bfloat16(), expert_ids, routing_weights)
        usage = torch.zeros_like(probabilities).scatter(1, expert_ids, 1 / TOP_K).mean(dim=0)
        return self.head(y.float()), EXPERT_COUNT * usage @ probabilities.mean(dim=0)


def train_model(model: BytePredictor, batches: Tensor) -> list[float]:
    """Returns the mean cross-entropy of each REPORT_INTERVAL steps, in nats per byte."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, len(batches))
    losses = []
    for batch in batches:
        logits, balance_loss = model(batch[:, :-1])
        loss = nn.functional.cross_entropy(logits, batch[:, -1])
        optimizer.zero_grad()
        (loss + BALANCE_COEFFICIENT * balance_loss).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return [chunk.mean().item() for chunk in torch.stack(losses).split(REPORT_INTERVAL)]


def compute_bigram_entropy(text: Tensor) -> float:
    """The lowest loss of any model that sees only the previous byte."""
    counts = torch.bincount(text[:-1] * BYTE_VALUE_COUNT + text[1:], minlength=BYTE_VALUE_COUNT**2)
    joint = counts.view(BYTE_VALUE_COUNT, BYTE_VALUE_COUNT) / counts.sum()
    return float(torch.special.entr(joint).sum() - torch.special.entr(joint.sum(dim=1)).sum())


def compare_training(device: str) -> None:
    torch.manual_seed(0)
    text = torch.tensor(list(" ".join("".join(topics.values()).split()).encode()))
    windows = text.unfold(0, CONTEXT_LENGTH + 1, 1)
    batches = windows[torch.randint(len(windows), (STEP_COUNT, BATCH_SIZE))].to(device)
    fp8_model = BytePredictor().to(device)
    bfloat16_model = copy.deepcopy(fp8_model)
    bfloat16_model.experts = Bfloat16Experts(bfloat16_model.experts)

    fp8_losses = train_model(fp8_model, batches)
    bfloat16_losses = train_model(bfloat16_model, batches)
    differences = []
    print("steps    FP8      bfloat16  difference")
    for index, (fp8_loss, bfloat16_loss) in enumerate(zip(fp8_losses, bfloat16_losses, strict=True)):
        differences.append(fp8_loss / bfloat16_loss - 1)
        print(f"to {(index + 1) * REPORT_INTERVAL:<5} {fp8_loss:<8.4f} {bfloat16_loss:<9.4f} {differences[-1]:+.2%}")

    is_close = all(abs(difference) <= MAX_LOSS_DIFFERENCE for difference in differences)
    check_result(is_close, f"the FP8 loss, within {MAX_LOSS_DIFFERENCE:.0%} throughout")
    bigram_entropy = compute_bigram_entropy(text)
    if not fp8_losses[-1] < bigram_entropy:
        sys.exit(f"the final loss is not below that of the best bigram model, {bigram_entropy:.4f}")
    print(f"the final loss is below that of the best bigram model, {bigram_entropy:.4f}")


def main() -> None:
    create_stream()
    compare_training("cuda")


if __name__ == "__main__":
    main()
