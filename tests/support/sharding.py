"""Checks a model under FSDP2 against the same model in one process."""

import copy
import logging
from unittest import mock

import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import weightpulse as wp
from support.models import logits
from weightpulse.torch import ShardedPublisher


def sharded(model, mesh):
    model = copy.deepcopy(model)
    layers = [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]
    for part in (*layers, model):
        fully_shard(part, mesh=mesh)
    return model


@torch.no_grad()
def train(*models):
    for model in models:
        logits(model)  # This leaves the root's parameters gathered.
        model.state_dict()
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.01)


def check(url, whole, mesh, *, gathers=False, **options):
    model = sharded(whole, mesh)
    with (
        mock.patch.object(logging.getLogger("weightpulse"), "warning") as warning,
        mock.patch.object(
            DTensor, "full_tensor", autospec=True, side_effect=DTensor.full_tensor
        ) as full,
        ShardedPublisher(url, dtype="bfloat16", **options) as publisher,
    ):
        alone = wp.Publisher(f"memory://{url}", dtype="bfloat16", **options)
        for step in range(2):
            train(whole, model)
            assert publisher.publish(model, step).digest == alone.publish(whole, step).digest
    assert warning.call_count == gathers
    assert "peft" in options or full.called == gathers
