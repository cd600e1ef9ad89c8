"""The chart of headline figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

_BACKENDS = (("with the native kernels", -0.2, "#1f5fa8"), ("on stock onnxruntime", 0.2, "#8fb8e0"))


def draw(bars: Mapping[str, Sequence[float]], path: Path) -> None:
    """`bars` gives each label its native and its portable speed-up."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.8 + 0.5 * len(bars)), layout="constrained")
    axes, rows = figure.subplots(), range(len(bars))
    for (label, shift, colour), ratios in zip(
        _BACKENDS, zip(*bars.values(), strict=True), strict=True
    ):
        drawn = axes.barh([row + shift for row in rows], ratios, 0.38, label=label, color=colour)
        axes.bar_label(drawn, fmt=" %.1fx")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(rows, list(bars))
    axes.set_xlabel("Speed-up on shuffled batches of 32 sentences, one thread")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    # Text stays text, and equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "onnxseq"}):
        figure.savefig(path, metadata={"Date": None})
