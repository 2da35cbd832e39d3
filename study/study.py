"""The sparsity study. Each experiment is kept once it ends, so a second call carries on."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import control
import language
import report
from cable import ISOLATED
from language import Run

ROOT = Path(__file__).parents[1]

RUNS = {
    "main": Run(steps=56, sync="weightpulse"),
    "twin-patched": Run(steps=56, rate=1e-5, sync="weightpulse"),
    "twin-dense": Run(steps=56, rate=1e-5, drift=True),
    "size-70m": Run("EleutherAI/pythia-70m"),
    "size-360m": Run("HuggingFaceTB/SmolLM2-360M-Instruct"),
    **{f"rate-{rate:.0e}": Run(rate=rate) for rate in (5e-7, 1e-6, 1e-4)},
    "pure-bf16": Run(master="bfloat16"),
    "views": Run(other_views=True),
    "sgd": Run(optimizer="SGD"),
    "sgd-1e-02": Run(optimizer="SGD", rate=1e-2),
    **{f"delay-{delay}": Run(steps=40, delay=delay) for delay in (4, 16, 32)},
}


def train(run: Run) -> dict[str, Any]:
    return {"run": asdict(run), **language.train(run)}


def measure_link() -> dict[str, Any]:
    language.load(Run.model, torch.bfloat16)  # Nothing downloads inside the namespace.
    transformers.AutoTokenizer.from_pretrained(Run.model)
    command = [*ISOLATED, sys.executable, str(ROOT / "study/link.py")]
    variables = {
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    return dict(json.loads(subprocess.check_output(command, env=variables)))


EXPERIMENTS: dict[str, Callable[[], dict[str, Any]]] = {
    **{name: partial(train, run) for name, run in RUNS.items()},
    **{name: partial(control.train, name) for name in control.TASKS},
    "link": measure_link,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(EXPERIMENTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=ROOT / "build/study")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - EXPERIMENTS.keys():
        parser.error(f"there is no experiment called {min(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    transformers.logging.disable_progress_bar()
    # Sums depend on how threads split them, so a seed alone would not repeat a run.
    torch.set_num_threads(1)
    for name in arguments.names or EXPERIMENTS:
        path = arguments.out / f"{name}.json"
        if not path.exists():
            started = time.monotonic()
            path.with_suffix(".part").write_text(json.dumps(EXPERIMENTS[name]()))
            path.with_suffix(".part").replace(path)
            print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
    if all((arguments.out / f"{name}.json").exists() for name in EXPERIMENTS):
        report.write(arguments.out)


if __name__ == "__main__":
    main()
