"""Real trainers, each in an environment of its own. `make test-trainers` runs these."""

import re

import pytest

from support.programs import ROOT, isolated

pytestmark = pytest.mark.trainers


def run(environment, ranks, program, *arguments):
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
    )
    print(*re.findall(r"measured: .*?(?:MB|ms)", output), sep="\n")
    assert output.count("passed") == max(ranks, 1)


@pytest.mark.parametrize("kind", ["zero3", "zero3-moe", "fsdp"])
def test_the_trainer_of_transformers(kind, tmp_path):
    run("deepspeed", 2, "with_trainer", tmp_path, kind)


def test_megatron(tmp_path):
    run("megatron", 4, "with_megatron", tmp_path)


def test_the_memory_of_the_engine_for_vllm(tmp_path):
    run("vllm", 2, "with_vllm", tmp_path)


def test_verl(tmp_path):
    run("verl", 0, "with_verl", tmp_path)
