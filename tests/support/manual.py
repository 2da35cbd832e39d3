from types import SimpleNamespace

import torch

import weightpulse
from support.weights import Trainer


def surroundings():
    """What the pages take for granted."""
    model, worker = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64).bfloat16()
    optimizer, trainer, loaded = torch.optim.AdamW(model.parameters(), lr=1e-5), Trainer(), {}

    def train(model):
        model(torch.randn(64)).sum().backward()
        optimizer.step()

    return {
        **{
            "torch": torch,
            "weightpulse": weightpulse,
            "url": "stream",
            "step": 0,
            "steps": 3,
            "train": train,
        },
        **{"model": model, "worker": worker, "optimizer": optimizer},
        **{"old": trainer.step(), "new": trainer.step(), "loaded": loaded},
        "engine": SimpleNamespace(
            load=lambda name, shape, positions, values: loaded.update({name: values})
        ),
    }
