"""Runs a program of this directory in a trainer's own environment."""

import re

from support.programs import ROOT, isolated


def run(environment, ranks, program, *arguments, **variables):
    python = ROOT / f"build/{environment}/bin/python"
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    output = isolated(
        python,
        *(launch if ranks else []),
        *("-m", f"trainers.{program}", *arguments),
        timeout=1200,
        DS_ACCELERATOR="cpu",
        TORCHDYNAMO_DISABLE=1,
        WANDB_MODE="disabled",
        DO_NOT_TRACK=1,
        **variables,
    )
    print(*re.findall(r"measured: .*?(?:MB|ms)", output), sep="\n")
    assert output.count("passed") == max(ranks, 1)
