"""Draws the sync times: a row of panels for each step, and a panel for each link."""

from pathlib import Path

from matplotlib.figure import Figure

from measure import Row

OURS, OTHERS = "#1a66c2", "#b4bac2"


def draw(tables: dict[str, list[Row]], links: list[str], path: Path) -> None:
    figure = Figure(figsize=(11, 0.4 + 2.7 * len(tables)), layout="constrained")
    figure.supxlabel(
        "Milliseconds from publish to commit. A hatched bar runs off its panel.", fontsize=10
    )
    parts = figure.subfigures(len(tables), squeeze=False)[:, 0]
    for part, (title, rows) in zip(parts, tables.items(), strict=True):
        part.suptitle(title, fontweight="bold", fontsize=11)
        names = [row["method"] for row in rows]
        colours = [OURS if name.startswith("weightpulse") else OTHERS for name in names]
        panels = part.subplots(1, len(links), sharey=True)
        panels[0].invert_yaxis()
        for axes, link in zip(panels, links, strict=True):
            times = [row[link] for row in rows]
            edge = min(max(times), 5 * min(times))
            bars = axes.barh(names, [min(time, edge) for time in times], color=colours)
            for bar, time in zip(bars, times, strict=True):
                bar.set(hatch="//" if time > edge else "", edgecolor="white")
            axes.bar_label(bars, [f"{time:,.0f}" for time in times], padding=3, fontsize=9)
            axes.set_xlim(0, 1.3 * edge)
            axes.set_title(link, loc="left", fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
