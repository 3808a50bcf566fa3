"""Draws the README's chart from benchmark results: python -m tools.chart CSV... --out docs/speed.png"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from tools.bench.gemm import MAX_DECODE_TOKENS

# A suite's file is named after it.
SUITES = {
    "moe_layer": "Expert layer",
    "group_gemm": "Grouped GEMM",
    "fp8": "FP8",
    "moe": "MoE",
    "projection": "Projection",
    "repeat_kv": "repeat_kv",
    "embedding": "Embedding",
}
PEERS = {
    "recorded_peer_us": "the fastest peer",
    "recorded_te_us": "Transformer Engine",
    "unfused_us": "PyTorch, then cudrv's quantize",
    "recorded_humming_us": "Humming",
    "recorded_ggml_us": "ggml",
    "torch_us": "PyTorch",
}
BAR_HEIGHT = 0.38


def describe_op(row: dict[str, str]) -> str:
    """Rows with one description share a bar."""
    op = row["op"]
    if "model" not in row or op == "forward_backward":
        return op.replace("_", " + ").replace(" rw", ", rowwise").replace(" both", ", both directions")
    if op.startswith("wgrad"):
        return "wgrad"
    return f"{'up to' if int(row['tokens']) <= MAX_DECODE_TOKENS else 'over'} {MAX_DECODE_TOKENS} tokens"


def read_limit_fractions(path: Path) -> dict[str, tuple[float, float]]:
    """For each op that has a peer, the geometric means of limit / time: cudrv's and the faster peer's."""
    cudrv_fractions = defaultdict(list)
    peer_fractions = defaultdict(list)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if times := {peer: float(row[column]) for column, peer in PEERS.items() if row.get(column)}:
                label = f"{SUITES[path.stem]}: {describe_op(row)}\n(against {' or '.join(times)})"
                cudrv_fractions[label].append(float(row["limit_us"]) / float(row["us"]))
                peer_fractions[label].append(float(row["limit_us"]) / min(times.values()))
    return {
        label: (geometric_mean(cudrv_fractions[label]), geometric_mean(peer_fractions[label]))
        for label in cudrv_fractions
    }


def draw_chart(fractions: dict[str, tuple[float, float]], card: str, output_path: Path) -> None:
    figure = Figure(figsize=(8.5, 1.2 + 0.46 * len(fractions)), layout="constrained")
    axes = figure.subplots()
    for series_index, (name, color) in enumerate((("cudrv", "#1f6fb2"), ("peer", "#b5b5b5"))):
        positions = [row + (series_index - 0.5) * BAR_HEIGHT for row in range(len(fractions))]
        bars = axes.barh(
            positions, [100 * pair[series_index] for pair in fractions.values()], BAR_HEIGHT, color=color, label=name
        )
        axes.bar_label(bars, fmt="%.0f", padding=-18, fontsize=8, color="black" if series_index else "white")
    axes.axvline(100, color="black", linestyle="--", linewidth=1, label="limit")
    axes.set_yticks(range(len(fractions)), list(fractions), fontsize=8)
    axes.set_ylim(len(fractions) - 0.4, -0.6)
    axes.set_xlabel(f"Speed on an {card}, as % of the hardware limit (geometric mean of the cases)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(output_path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="CSV", help=f"named after: {', '.join(SUITES)}")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    if unknown := [str(path) for path in arguments.files if path.stem not in SUITES]:
        parser.error(f"{unknown[0]} is not named after a suite: {', '.join(SUITES)}")
    fractions = {label: pair for path in arguments.files for label, pair in read_limit_fractions(path).items()}
    with arguments.files[0].open(newline="") as file:
        draw_chart(fractions, next(csv.DictReader(file))["card"], arguments.out)


if __name__ == "__main__":
    main()
