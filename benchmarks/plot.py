"""Draws the ratios and the loss curves from the file that `python -m benchmarks --json` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import report

_CURVES = {"llama/eager": ("PyTorch eager", "-"), "llama/xla": ("torch_xla_triton", ".")}


def _draw_ratios(axes: Axes, figures: dict[str, Any]) -> None:
    rows = report.charted_rows(figures)
    ratios = [figures[row.ours] / figures[row.peer] for row in rows]
    bars = axes.barh(
        [f"{row.what} / {row.peer_name}".replace("`", "") for row in rows],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["tab:blue" if ratio <= 1 else "tab:orange" for ratio in ratios],
    )
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(min(ratios) - 0.15, max(ratios) + 0.2), xlabel="ours / peer (lower is better)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(y=0.01)
    axes.invert_yaxis()


def _draw_losses(axes: Axes, figures: dict[str, Any]) -> None:
    for name, (label, style) in _CURVES.items():
        losses = figures.get(f"{name}:losses", [])
        axes.plot(range(1, len(losses) + 1), losses, style, label=label)
    axes.set(xlabel="step", ylabel="Llama's loss")
    axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+")
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    figures = report.merged([json.loads(file.read_text()) for file in options.json])

    figure = Figure(figsize=(13, 7.5), layout="constrained")
    figure.suptitle(figures["gpu"])
    ratios, losses = figure.subplots(1, 2, width_ratios=(5, 4))
    _draw_ratios(ratios, figures)
    _draw_losses(losses, figures)
    figure.savefig(options.image, dpi=90)


if __name__ == "__main__":
    main()
