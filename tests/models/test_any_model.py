"""Either a call refuses, or the synced folder behaves as the trainer's own saved model."""

import json
import os
import random
import shutil

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers as tf

import weightpulse as wp
from support.models import FAMILIES, build, load, logits, nudge
from support.recipes import fp8, plain_fp8, spread, tensors_in

SEEDS = range(400 if os.environ.get("WEIGHTPULSE_LONG") else 40)
CHAT = [{"role": "user", "content": "a"}]


def save_tokenizer(folder, word, *, in_config):
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=plain)
    tokenizer.chat_template = word + " {{ messages[0].content }}"
    tokenizer.save_pretrained(folder, save_jinja_files=not in_config)


def rendering(folder):
    return tf.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        CHAT, tokenize=False
    )


def round_like(folder, saved):
    """Round the saved model's matrices that `folder` has in FP8, and no others."""
    theirs, own = tensors_in(folder), {n: t.clone() for n, t in tensors_in(saved).items()}
    for name in (name for name in own if f"{name}_scale_inv" in theirs):
        codes, scales = plain_fp8(own[name], (4, 4))
        own[name] = (codes.float() * spread(scales, (4, 4), codes.shape)).bfloat16()
    safetensors.torch.save_file(own, saved / "model.safetensors", {"format": "pt"})


def train(model, choose):
    """Change what a trainer may change."""
    if choose([True, False, False]):
        model.resize_token_embeddings(72, mean_resizing=False)
    if choose([True, False]):
        model.generation_config.eos_token_id = [2, 9]
    if choose([True, False, False]):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return nudge(model)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_synced_folder_is_the_trainers_model(seed, tmp_path):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    family, base, worker = choose([*FAMILIES]), tmp_path / "base", tmp_path / "worker"
    build(family).save_pretrained(base, max_shard_size=choose(["20KB", "1GB"]))
    save_tokenizer(base, "trained", in_config=choose([True, False]))
    files, recipe = choose([base, None]), choose([None, None, fp8((4, 4))])
    existing = choose([None, "release", "older", "quantised"])
    if existing == "quantised":
        wp.Publisher(tmp_path / "old", files=base, quantize=fp8((4, 4))).publish(build(family), 0)
        wp.sync(tmp_path / "old", worker)
        (worker / ".weightpulse.json").unlink()
    elif existing:
        shutil.copytree(base, worker)
    if existing == "older":
        build(family).save_pretrained(worker)
        save_tokenizer(worker, "older", in_config=False)
    model = train(load(family, base), choose)
    is_adapted = isinstance(model, peft.PeftModel)
    # Only a module can tell its stop tokens, or have its adapter merged.
    as_module = is_adapted or model.generation_config.eos_token_id != 2 or choose([True, False])
    own = tmp_path / "own"
    try:
        with wp.Publisher(tmp_path / "run", files=files, quantize=recipe) as publisher:
            for step in range(2):
                nudge(model)
                if not as_module:
                    model.save_pretrained(own)
                publisher.publish(model if as_module else tensors_in(own), step)
                wp.sync(tmp_path / "run", worker)
    except wp.SchemaMismatch:
        assert not as_module, "a module has all that a right folder needs"
        return
    if not (worker / "config.json").exists():
        assert not any([as_module, files, existing])
        return
    (model.merge_and_unload() if is_adapted else model).save_pretrained(own)
    if recipe:
        assert "quantization_config" in json.loads((worker / "config.json").read_text())
        round_like(worker, own)
    found, expected = load(family, worker), load(family, own)
    assert torch.equal(logits(found), logits(expected))
    assert found.generation_config.eos_token_id == expected.generation_config.eos_token_id
    if files:
        assert rendering(worker) == rendering(base)
