"""The short form of the study's identical training."""

from dataclasses import replace

import pytest

import language

pytestmark = pytest.mark.long


def test_training_is_the_same_under_dense_sync_and_patches_while_added_deltas_drift():
    run = language.Run("EleutherAI/pythia-70m", steps=3, rate=1e-5)
    dense = language.train(replace(run, drift=True))["history"]
    patched = language.train(replace(run, sync="weightpulse"))["history"]
    drift = [step.pop("drift") for step in dense]
    assert dense == patched
    assert len({step["policy"] for step in patched}) == 3
    assert min(drift[-1].values()) > 0
