"""Draw the speed-ups in files that `cpu --json` and `gpu --json` wrote, one panel for each."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

TITLES = {
    "cuda": "GPU, FP16: speed-up over torch.compile",
    "cpu": "CPU, FP32: over the faster of ONNX Runtime and OpenVINO",
}
COLOURS = ["#1f6feb", "#f0883e", "#8fb8f7", "#f8c9a3"]


def draw(axes: plt.Axes, report: dict) -> None:
    series: dict[str, dict[str, float]] = {}
    models = list(dict.fromkeys(result["model"] for result in report["results"]))
    is_repeated = len(models) < len(report["results"])
    for result in report["results"]:
        threads = f", {result['threads']} thread(s)" if result["threads"] else ""
        label = f"batch {result['batch']}{threads}" if is_repeated else "each at its usual batch"
        series.setdefault(label, {})[result["model"]] = result["speedup"]
    height = 0.8 / len(series)
    for number, (label, speedups) in enumerate(series.items()):
        places = np.arange(len(models)) - 0.4 + (number + 0.5) * height
        bars = axes.barh(
            places,
            [speedups.get(m) or np.nan for m in models],
            height,
            label=label,
            color=COLOURS[number % 4],
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(models)), models)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_title(TITLES[report["device"]], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.07))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", type=Path, nargs="+", metavar="JSON")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="IMAGE")


def run(args: argparse.Namespace) -> None:
    size = (5.5 * len(args.reports), 4.6)
    figure, panels = plt.subplots(
        1, len(args.reports), figsize=size, squeeze=False, layout="constrained"
    )
    for axes, path in zip(panels[0], args.reports, strict=True):
        draw(axes, json.loads(path.read_text()))
    figure.savefig(args.output, dpi=130)
