"""Real Megatron Core and Bridge, in an environment of their own."""

import pytest

from trainers.launch import run

QUICK_IMPORTS = {"USE_TF": 0, "PYTHONDONTWRITEBYTECODE": ""}


def test_real_steps_and_the_adapter_of_slime(tmp_path):
    """One launch does both, since importing Megatron takes longer than the checks."""
    run("megatron", 2, "with_megatron", tmp_path, **QUICK_IMPORTS)


@pytest.mark.trainers
def test_every_layout(tmp_path):
    run("megatron", 4, "with_megatron", tmp_path, **QUICK_IMPORTS)
