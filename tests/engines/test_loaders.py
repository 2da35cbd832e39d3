"""The engines' own loaders take what a recipe makes. `make test-engines` tries every family."""

import json
import os
import re

import pytest
import safetensors.torch

import weightpulse as wp
from support.programs import ROOT, isolated
from support.recipes import COMPRESSED, fp8, int4, synced, tensors_in
from support.small import GENERATORS, small_model

RECIPES = {"plain": None, "fp8": fp8(), "channel": COMPRESSED["fp8 by channel"], "int4": int4()}
FAMILIES = {
    "vllm": "deepseek_v3 gemma4_text glm4v granitemoe llama4 qwen3_5 qwen3_next qwen3_vl_moe",
    "sglang": "glm4_moe granitemoe lfm2 nemotron_h qwen2_5_vl qwen3_vl_moe",
}
# The engine has no kernel for these on a CPU, or fails on any checkpoint of the format.
ENGINE_LIMITS = re.compile(
    "No WNA16 MoE backend|Failed to find a kernel|shared_experts.gate_up_proj.weight.dtype"
    "|Unable to find matching target|ParallelLinear' object has no attribute 'weight'"
)
# The engine's own code for these families cannot load the format, whatever the config says.
ENGINE_FAULTS = {
    "vllm": {"blip-2": "fp8 channel int4", "bloom": "int4"},
    "sglang": {
        # Its loader for Llama renames the scales of block FP8, and then skips them.
        **dict.fromkeys(["llama", "ministral3", "mistral", "phi3"], "fp8"),
        **dict.fromkeys(["internlm3", "iquestcoder"], "fp8"),
        **dict.fromkeys(["gpt_bigcode", "olmo", "stablelm"], "fp8 channel int4"),
        "beam": "fp8 int4",
        "granitemoe_swa": "fp8",
    },
}


def save_release(model, folder):
    """Save the model as its makers do, where that differs from what transformers saves."""
    model.save_pretrained(folder)
    if model.config.model_type == "qwen3_vl_moe":
        tensors = {n: t.mT if ".experts." in n else t for n, t in tensors_in(folder).items()}
        packed = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(packed, folder / "model.safetensors")
    return folder


def publish_all_ways(family, root):
    """Return the family's folder, or None if it cannot be built small."""
    if (model := small_model(family)) is None:
        return None
    release = save_release(model, root / "releases" / family)
    (root / family).mkdir()
    for name, recipe in RECIPES.items():
        try:
            folder = synced(model, root / "runs" / family / name, recipe, files=release)
        except wp.InvalidArgument:
            assert recipe
            continue
        folder.rename(root / family / name)
    return root / family


def load_all(engine, folders):
    report = isolated(
        *(ROOT / f"build/{engine}/bin/python", "-m", "engines.loaders", engine, *folders),
        timeout=3000,
        PYTHONPATH=f"{ROOT}/tests/engines/cpu:{ROOT}/tests",
        PYTHONDONTWRITEBYTECODE="",
        DO_NOT_TRACK=1,
        SHIM_QUANTIZED=1,
        TORCHDYNAMO_DISABLE=1,
    )
    return dict(map(json.loads, re.findall("^loaded: (.*)", report, re.MULTILINE)))


@pytest.mark.parametrize("engine", FAMILIES)
def test_the_engine_loads_each_quantised_folder_as_it_loads_the_plain_one(engine, tmp_path):
    needed = FAMILIES[engine].split()
    families = sorted(GENERATORS) if os.environ.get("WEIGHTPULSE_LONG") else needed
    folders = [publish_all_ways(family, tmp_path) for family in families]
    loaded = load_all(engine, filter(None, folders))
    assert {family: loaded[family].get("fp8", loaded[family]) for family in needed} == {
        family: [] for family in needed
    }
    faults = {
        (family, name): found[0]
        for family, by_recipe in loaded.items()
        for name, found in by_recipe.items()
        if name != "plain"
        and found
        and not ENGINE_LIMITS.search(found[0])
        and name not in ENGINE_FAULTS[engine].get(family, "")
    }
    assert not faults, "\n".join(f"{case}: {fault[-200:]}" for case, fault in faults.items())
