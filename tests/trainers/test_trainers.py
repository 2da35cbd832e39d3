"""Real trainers, each in an environment of its own. `make test-trainers` runs these."""

import pytest

from trainers.launch import run

pytestmark = pytest.mark.trainers


@pytest.mark.parametrize("kind", ["zero3", "zero3-moe", "fsdp"])
def test_the_trainer_of_transformers(kind, tmp_path):
    run("deepspeed", 2, "with_trainer", tmp_path, kind)


def test_the_memory_of_the_engine_for_vllm(tmp_path):
    run("vllm", 2, "with_vllm", tmp_path)


def test_verl(tmp_path):
    run("verl", 0, "with_verl", tmp_path)
