import json

import pytest
import safetensors.torch

from support.weights import Trainer


@pytest.fixture
def steps(tmp_path):
    """Three consecutive checkpoints, each as a file and as a sharded folder."""
    trainer, paths = Trainer(), []
    for step in range(3):
        weights = trainer.step()
        file, folder = tmp_path / f"step {step} é.safetensors", tmp_path / f"checkpoint-{step}"
        safetensors.torch.save_file(weights, file, metadata={"format": "pt"})
        folder.mkdir()
        shards = {
            name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(weights)
        }
        for shard in set(shards.values()):
            safetensors.torch.save_file(
                {n: t for n, t in weights.items() if shards[n] == shard}, folder / shard
            )
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": shards})
        )
        (folder / "config.json").write_text(f'{{"step": {step}}}')
        (folder / "optimizer.pt").write_text("not for workers")
        paths.append((file, folder))
    return paths
