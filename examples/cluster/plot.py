"""Draws reward, bytes, stall and pause by step, with the kills marked."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from journal import Journal
from weightpulse import Version

BLUE, ORANGE, GREY, RED = "#1a66c2", "#e08a1e", "#9aa1ab", "#c2301a"


def draw(journal: Journal, versions: dict[int, Version], path: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    panels = reward, size, stall, pause = figure.subplots(4, sharex=True)
    steps = journal.read("step")
    kept = list({each["step"]: each for each in steps}.values())
    abandoned = [each for each in steps if each not in kept]

    for axes, field in ((reward, "reward"), (size, "bytes"), (stall, "stall")):
        axes.plot([e["step"] for e in kept], [e[field] for e in kept], ".-", color=BLUE)
        lost = [e["step"] for e in abandoned], [e[field] for e in abandoned]
        axes.plot(*lost, "x", color=GREY, label="lost with the trainer" if axes is reward else None)
    size.axhline(steps[0]["dense_bytes"], color=GREY, linestyle="--", label="the whole model")

    updates = journal.read("update")
    for name, colour in zip(sorted({e["name"] for e in updates}), (BLUE, ORANGE), strict=True):
        own = [e for e in updates if e["name"] == name]
        at = [versions[e["sequence"]].step for e in own]
        pause.plot(at, [e["pause"] for e in own], ".", color=colour, label=name)
    firsts = [e for e in updates if e["number"] == 1]
    traced = [versions[e["sequence"]].step for e in firsts], [e["pause"] for e in firsts]
    pause.plot(*traced, "o", color=GREY, fillstyle="none", markersize=9, label="first, with trace")

    # A kill is logged with the last step that ended, so it falls within the next one.
    for kill, back in zip(journal.read("kill"), journal.read("back"), strict=True):
        at_kill = kill["step"] + 0.5
        for axes in panels:
            axes.axvline(at_kill, color=RED, linewidth=1)
            axes.axvspan(at_kill, max(at_kill, back["step"] + 0.5), color=RED, alpha=0.07, lw=0)
        above = reward.get_xaxis_transform()
        reward.text(at_kill, 1.04, f"kill\n{kill['part']}", color=RED, ha="center", transform=above)

    labels = ("Reward", "Bytes published", "Trainer's stall", "Server's pause")
    for axes, label, unit in zip(panels, labels, ("", "B", "s", "s"), strict=True):
        axes.set_ylabel(label)
        axes.spines[["top", "right"]].set_visible(False)
        if unit:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(EngFormatter(unit))
            axes.yaxis.set_minor_formatter(NullFormatter())
            low, high = axes.get_ylim()
            axes.set_ylim(10 ** math.floor(math.log10(low)), high)
        if axes is not stall:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    pause.set_xlabel("Step. A part is down in the shaded steps.")
    pause.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path, dpi=110)
