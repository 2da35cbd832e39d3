"""Real trainers, each in an environment of its own. `make test-trainers` runs the longer ones."""

import pytest

from support.programs import ROOT
from trainers.launch import run

VERL_ON_A_CPU = {
    "PYTHONPATH": f"{ROOT}/tests/engines/cpu:{ROOT}/tests",
    # On a busy machine, Ray would give up on workers that are still importing.
    "RAY_worker_register_timeout_seconds": 600,
    "VERL_ENGINE_DEVICE": "cuda",  # verl registers its FSDP engine only for accelerators.
    "VERL_PLATFORM": "cpu",
    "VERL_USE_EXTERNAL_MODULES": "trainers.verl_cpu",
}


def longer(*values):
    return [pytest.param(value, marks=pytest.mark.trainers) for value in values]


@pytest.mark.parametrize("kind", ["zero3", *longer("zero3-moe", "fsdp")])
def test_the_trainer_of_transformers(kind, tmp_path):
    run("deepspeed", 2, "with_trainer", tmp_path, kind)


@pytest.mark.trainers
def test_the_memory_under_zero3(tmp_path):
    run("deepspeed", 2, "with_trainer", tmp_path, "memory")


@pytest.mark.trainers
def test_the_memory_of_the_engine_for_vllm(tmp_path):
    run("vllm", 2, "with_vllm", tmp_path)


@pytest.mark.parametrize("family", ["tied", *longer("moe")])
def test_verl(family, tmp_path):
    run("verl", 0, "with_verl", tmp_path, family, **VERL_ON_A_CPU)


@pytest.mark.trainers
def test_verls_host_copies_and_costs(tmp_path):
    run("verl", 0, "with_verl_copies", tmp_path)
