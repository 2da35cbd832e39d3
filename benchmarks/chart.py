"""Draws one comparison table."""

from pathlib import Path

from matplotlib.figure import Figure

from measure import Row

OURS, OTHERS, LIMIT = "#1a66c2", "#b4bac2", "#444444"


def draw(title: str, rows: list[Row], path: Path) -> None:
    methods = sorted((row for row in rows if "peak MB" in row), key=lambda row: -row["bytes"])
    panels = {
        "Bytes on the wire (MB)": [row["bytes"] / 1e6 for row in methods],
        "Trainer stall (ms)": [row["encode ms"] for row in methods],
        "Worker pause (ms)": [row.get("pause ms", 0) for row in methods],
    }
    names = [row["method"] for row in methods]
    colours = [OURS if name.startswith("weightpulse") else OTHERS for name in names]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle(f"{title}; one thread, logarithmic scales, shorter is better", color=LIMIT)
    for axes, (label, values) in zip(
        figure.subplots(1, 3, sharey=True), panels.items(), strict=True
    ):
        bars = axes.barh(names, values, color=colours, log=True)
        axes.bar_label(
            bars, [f"{v:,.0f}" if v >= 100 else f"{v:.3g}" if v else "" for v in values], padding=3
        )
        axes.set_xlim(min(filter(None, values)) / 2, max(values) * 5)
        axes.set_title(label, loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
