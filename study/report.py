"""Turns the results into the tables and the chart of study/README.md."""

import json
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

Results = dict[str, Any]
# Every variant is compared over the same steps, which all of them ran.
FIRST_STEPS = 11
VARIANTS = {
    "The main run": ("main", "BF16"),
    "pythia-70m": ("size-70m", "BF16"),
    "SmolLM2-360M": ("size-360m", "BF16"),
    "Rate 5e-7": ("rate-5e-07", "BF16"),
    "Rate 1e-6": ("rate-1e-06", "BF16"),
    "Rate 1e-5": ("twin-patched", "BF16"),
    "Rate 1e-4": ("rate-1e-04", "BF16"),
    "No FP32 master weights": ("pure-bf16", "BF16"),
    "Seen as FP8": ("views", "FP8"),
    "Seen as F16": ("views", "F16"),
    "Seen as FP32": ("views", "FP32"),
    "SGD": ("sgd", "BF16"),
    "SGD at 1e-2": ("sgd-1e-02", "BF16"),
}
DELAYS = {1: "main", 4: "delay-4", 16: "delay-16", 32: "delay-32"}
DELAY_STEPS = 40
# A full Ethernet frame of 1,514 bytes carries 1,448 of TCP payload.
FRAMING = 1514 / 1448
STEP_SECONDS, UTILISATION = 50, 0.9


def changed(profile: Results, gap: int, steps: int | None = None) -> list[float]:
    """Percentages, for each pair that lies `gap` apart within the first `steps` steps."""
    shares = [
        100 * pair["changed"] / pair["elements"] for pair in profile["pairs"] if pair["gap"] == gap
    ]
    return shares if steps is None else shares[: steps + 1 - gap]


def rewards(run: Results) -> list[float]:
    return [mean(step["rewards"]) for step in run["history"]]


def table(title: str, heading: str, rows: list[list[object]]) -> None:
    def cell(value: object) -> str:
        return (
            (f"{value:,.0f}" if value >= 1000 else f"{value:.3g}")
            if isinstance(value, float)
            else str(value)
        )

    print(f"\n### {title}\n\n| {heading} |\n{'|---' * len(rows[0])}|")
    for row in rows:
        print(f"| {' | '.join(map(cell, row))} |")


def modelled_sync(row: Results, rows: list[Results]) -> float:
    """What a sync takes on an open link, plus its time on the wire."""
    (open_link,) = [each for each in rows if each["method"] == row["method"] and not each["mbit"]]
    return float(
        open_link["sync"] + (8e-6 * FRAMING * row["bytes"] / row["mbit"] if row["mbit"] else 0)
    )


def print_sparsity(results: Results) -> None:
    main = results["main"]["profiles"]["BF16"]
    gaps = (1, 2, 4, 8, 16, 32)
    table(
        "The main run",
        "k | " + " | ".join(map(str, gaps)),
        [["Changed, %", *(mean(changed(main, k)) for k in gaps)]],
    )
    print(f"\nA step changes {min(changed(main, 1)):.2f}% to {max(changed(main, 1)):.2f}%.")
    print(f"Gradients: {main['gradient_density']:.6%} dense. Too large: {main['too_large']:.2%}.")
    rows: list[list[object]] = []
    for label, (name, view) in VARIANTS.items():
        profile = results[name]["profiles"][view]
        eight = changed(profile, 8, FIRST_STEPS)
        size = mean(step["relative_bytes"] for step in profile["steps"][:FIRST_STEPS])
        weight = results[name]["median_weight"]
        rows.append(
            [
                label,
                weight,
                mean(changed(profile, 1, FIRST_STEPS)),
                mean(eight) if eight else "",
                profile["dense_bytes"] / size,
            ]
        )
    table("Causes", "Run | Median weight | Changed in 1 step, % | In 8, % | Dense / patch", rows)
    table(
        "Delay",
        "Delay | Changed in 1 step, % | In 8, % | In 32, %",
        [
            [
                delay,
                *(
                    mean(changed(results[name]["profiles"]["BF16"], k, DELAY_STEPS))
                    for k in (1, 8, 32)
                ),
            ]
            for delay, name in DELAYS.items()
        ],
    )
    table(
        "Control tasks",
        "Algorithm | Return, before and after | View | Changed in a sync, % | Dense / patch",
        [
            [
                f"{name}, {results[name]['task']}",
                "{:.0f} to {:.0f}".format(*results[name]["returns"]),
                view,
                mean(changed(profile, 1)),
                profile["dense_bytes"] / profile["relative_bytes"],
            ]
            for name in ("PPO", "DDPG")
            for view, profile in results[name]["profiles"].items()
        ],
    )


def print_twins(results: Results) -> None:
    dense, patched = results["twin-dense"], results["twin-patched"]
    pairs = list(zip(dense["history"], patched["history"], strict=True))
    same = sum(all(a[key] == b[key] for key in b) for a, b in pairs)
    print(f"\nWeights and rewards are the same at {same} of {len(pairs)} steps.")
    print(
        f"Mean reward: {mean(rewards(patched)[:10]):.2f} in the first ten, "
        f"{mean(rewards(patched)[-10:]):.2f} in the last."
    )
    elements = dense["profiles"]["BF16"]["elements"]
    for kind, wrong in dense["history"][-1]["drift"].items():
        print(f"Adding deltas of the {kind} leaves {wrong:,} wrong ({wrong / elements:.3%}).")


def print_link(results: Results) -> None:
    rows = results["link"]["rows"]

    def busy(row: Results, sync: float) -> float:
        return float(100 * row["work"] / (row["work"] + sync))

    table(
        "A limited link",
        "Sync | Mbit/s | MB | Sync, s | Modelled, s | Utilisation, % | Modelled, %",
        [
            [
                row["method"],
                row["mbit"] or "open",
                row["bytes"] / 1e6,
                row["sync"],
                modelled_sync(row, rows),
                busy(row, row["sync"]),
                busy(row, modelled_sync(row, rows)),
            ]
            for row in rows
        ],
    )
    main, small = (results[name]["profiles"]["BF16"] for name in ("main", "size-70m"))
    per_change = main["relative_bytes"] / mean(step["changed"] for step in main["steps"])
    sizes = {
        "Dense": 2.0,
        "As in the main run": main["relative_bytes"] / main["elements"],
        "The paper's 1%, at our bytes a change": 0.01 * per_change,
        "As for pythia-70m": small["relative_bytes"] / small["elements"],
    }
    allowed = STEP_SECONDS * (1 - UTILISATION) / UTILISATION
    table(
        "Gbit/s needed (modelled)",
        "Sync | Bytes a parameter | 7B | 70B | 1T",
        [
            [label, size, *(8 * size * billions / allowed for billions in (7, 70, 1000))]
            for label, size in sizes.items()
        ],
    )


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(12, 6.6), layout="constrained")
    time, gaps, rates, reward, drift, link = figure.subplots(2, 3).flat
    main, dense, patched = (
        results["main"]["profiles"]["BF16"],
        results["twin-dense"],
        results["twin-patched"],
    )
    for gap in (32, 16, 8, 4, 2, 1):
        time.plot(range(gap, len(main["steps"]) + 1), changed(main, gap), label=f"k = {gap}")
    time.set(
        title="Through training",
        xlabel="step",
        ylabel="changed over k steps, %",
        yscale="log",
        ylim=(0.1, None),
    )
    for delay, name in DELAYS.items():
        gaps.plot(
            range(1, 33),
            [
                mean(changed(results[name]["profiles"]["BF16"], k, DELAY_STEPS))
                for k in range(1, 33)
            ],
            label=f"delay {delay}",
        )
    gaps.set(title="Off-policy delay", xlabel="k", ylabel="changed over k steps, %")
    runs = [
        results[name] for name in ("rate-5e-07", "rate-1e-06", "main", "twin-patched", "rate-1e-04")
    ]
    for gap in (8, 1):
        rates.loglog(
            [run["run"]["rate"] for run in runs],
            [mean(changed(run["profiles"]["BF16"], gap, FIRST_STEPS)) for run in runs],
            "o-",
            label=f"k = {gap}",
        )
    rates.set(title="Learning rate", xlabel="rate", ylabel="changed over k steps, %")
    reward.plot(rewards(dense), linewidth=4, color="#b4bac2", label="dense sync")
    reward.plot(rewards(patched), linewidth=1, label="weightpulse")
    reward.set(title="Identical training", xlabel="step", ylabel="mean reward")
    for kind in dense["history"][0]["drift"]:
        drift.semilogy(
            [step["drift"][kind] for step in dense["history"]], label=f"deltas of the {kind}"
        )
    drift.set(title="Drift when deltas are added", xlabel="step", ylabel="wrong elements")
    rows = results["link"]["rows"]
    for method in ("patches", "dense"):
        own = [row for row in rows if row["method"] == method and row["mbit"]]
        speeds = [row["mbit"] for row in own]
        (dots,) = link.semilogx(
            speeds,
            [100 * row["work"] / (row["work"] + row["sync"]) for row in own],
            "o",
            label=method,
        )
        link.semilogx(
            speeds,
            [100 * row["work"] / (row["work"] + modelled_sync(row, rows)) for row in own],
            color=dots.get_color(),
            linewidth=1,
        )
    link.set(
        title="A limited link (lines are modelled)",
        xlabel="Mbit/s",
        ylabel="utilisation, %",
        ylim=(0, 100),
    )
    for axes in figure.axes:
        axes.legend(frameon=False, fontsize=9, ncols=3 if axes is time else 1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def write(folder: Path) -> None:
    results = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    print_sparsity(results)
    print_twins(results)
    print_link(results)
    draw(results, folder / "study.png")
    print(f"\nThe chart is {folder / 'study.png'}")
