"""Checkpoint folders with shards and subfolders."""

import json

import numpy as np
import safetensors.numpy

MANIFESTS = {
    "embedder": ("modules.json", [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense/"}]),
    "pipeline": ("model_index.json", {"_class_name": "P", "unet": ["a", "b"], "vae": ["a", "b"]}),
}
MODELS = {
    "sharded": ["model"],
    "embedder": ["model", "2_Dense/model"],
    "pipeline": ["unet/diffusion_pytorch_model", "vae/diffusion_pytorch_model"],
}


def save(folder, kind, step):
    """The first of its models has two shards. Every file differs from step to step."""
    for number, model in enumerate(MODELS[kind]):
        path = folder / model
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_name("config.json").write_text(json.dumps({"step": step}))
        names = [f"{path.name}-0000{i}-of-00002" for i in (1, 2)] if number == 0 else [path.name]
        shards = {f"w{i}": f"{name}.safetensors" for i, name in enumerate(names)}
        for seed, (tensor, shard) in enumerate(shards.items()):
            values = np.random.default_rng(seed + 9 * number).random(3000, np.float32)
            values[:step] = 0
            safetensors.numpy.save_file(
                {tensor: values}, path.with_name(shard), {"format": "pt", "step": str(step)}
            )
        if number == 0:
            index = path.with_suffix(".safetensors.index.json")
            index.write_text(json.dumps({"metadata": {}, "weight_map": shards}, indent=3))
    if kind in MANIFESTS:
        name, content = MANIFESTS[kind]
        (folder / name).write_text(json.dumps(content))
    if kind == "embedder":
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text("{}")
    return folder


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("[!.]*")
        if path.is_file()
    }
