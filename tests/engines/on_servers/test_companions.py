"""Draft models and LoRA adapters, which a server holds beside its model."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import weightpulse as wp
from engines.checks import answers
from engines.run import Run, save_model
from support.engines import Sglang, Vllm
from weightpulse.vllm import Client


def save_with(tensors, folder, config_from, **config):
    folder.mkdir(exist_ok=True)
    stock = json.loads((config_from / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stock | config))
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, folder / "model.safetensors")


def save_both(method, model, weights, folder):
    """Return the options that load the draft model, which is in `weights` beside its target."""
    draft = {n.removeprefix("draft/"): t for n, t in weights.items() if n.startswith("draft/")}
    own = {n: t for n, t in weights.items() if not n.startswith("draft/")}
    save_with(own, folder, model, num_nextn_predict_layers=1)
    save_with(draft, folder / "draft", model, num_hidden_layers=1)
    return "probe_load_draft", method, folder / "draft"


def draft_tensors(method, target):
    layer = {n.removeprefix("model.layers.1."): t + 0.01 for n, t in target.items() if ".1." in n}
    mixer = torch.randn(128, 256).bfloat16()
    if method == "eagle":
        own = {f"layers.0.{n}": t for n, t in layer.items() if n != "input_layernorm.weight"}
        return {f"draft/{n}": t for n, t in (own | {"fc.weight": mixer}).items()}
    layer |= {
        f"{n}.weight": torch.rand(128).bfloat16() for n in ("enorm", "hnorm", "shared_head.norm")
    }
    layer |= {"eh_proj.weight": mixer}
    # A release has these copies, though vLLM shares the target's.
    layer |= {
        f"{n}.weight": target["lm_head.weight"] + 1 for n in ("embed_tokens", "shared_head.head")
    }
    return {f"model.layers.2.{name}": tensor for name, tensor in layer.items()}


@pytest.mark.parametrize(("method", "family"), [("mtp", "mla"), ("eagle", "llama")])
def test_a_draft_model(folder, method, family):
    model = save_model(
        family, folder / "model", **{"first_k_dense_replace": 3} if method == "mtp" else {}
    )
    target = safetensors.torch.load_file(model / "model.safetensors")
    both = target | draft_tensors(method, target)
    save_with(both, folder / "both", model)
    run = Run(folder / "both", folder / "run", "relative")
    load_draft = save_both(method, model, both, folder / "start")
    with Vllm(folder / "start", *Vllm.EXTENSION) as server:
        server.probe(*load_draft)
        (first,) = server.probe("probe_draft")
        client = Client(server.address, run.url)
        for _ in range(2):
            done = client.update(run.step())
        assert not done.was_complete
        assert all(".embed_tokens" in name or ".head" in name for name in done.proof.unused)
        held = server.probe("probe_draft"), answers(server)
        assert all(
            new != old for new, old in zip(held[0][0], first, strict=True) if "proj" in old[0]
        )
        # A trainer that does not train the draft model need not send it.
        client = Client(server.address, Run(model, folder / "target").url)
        assert sorted(client.update(1).proof.proved) == sorted(target)
    load_draft = save_both(method, model, run.weights, folder / "last")
    with Vllm(folder / "last", *Vllm.EXTENSION) as server:
        server.probe(*load_draft)
        assert (server.probe("probe_draft"), answers(server)) == held


def test_a_draft_model_on_sglang(folder):
    def serve(weights, name):
        draft = save_both("eagle", model, weights, folder / name)[-1]
        config = json.loads((draft / "config.json").read_text())
        config["architectures"] = ["LlamaForCausalLMEagle"]
        (draft / "config.json").write_text(json.dumps(config))
        options = "--speculative-algorithm EAGLE --speculative-num-steps 1"
        options += " --speculative-eagle-topk 1 --speculative-num-draft-tokens 2"
        path = "--speculative-draft-model-path"
        return Sglang(folder / name, *options.split(), path, draft, SHIM_DRAFT=1)

    model = save_model("llama", folder / "model")
    target = safetensors.torch.load_file(model / "model.safetensors")
    bias = {"draft/fc.bias": torch.rand(128).bfloat16()}
    save_with(both := target | draft_tensors("eagle", target) | bias, folder / "both", model)
    run = Run(folder / "both", folder / "run", "relative")
    with serve(both, "start") as server:
        for _ in range(2):
            done = Client(server.address, run.url, api_key=server.key).update(run.step())
        assert (done.was_complete, sorted(done.proof.proved)) == (False, sorted(both))
        held = server.checksums()
    with serve(run.weights, "last") as server:
        assert server.checksums() == held


def test_an_adapter(folder):
    model = save_model("dense", folder / "model")
    config = peft.LoraConfig(
        r=8, lora_alpha=32, target_modules="all-linear", init_lora_weights=False
    )
    trainer = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    publisher = wp.Publisher(url := folder / "run", background=False, peft="adapter")
    publisher.publish(trainer, 0)
    wp.sync(url, folder / "first")
    options = [*Vllm.EXTENSION, "--enable-lora", "--max-cpu-loras", 2, "--lora-modules"]
    shutil.copytree(folder / "first", folder / "other")
    with Vllm(model, *options, f"policy={folder}/first", f"other={folder}/other") as server:
        base, seen = answers(server), [server.logprobs(model="policy")]
        with pytest.raises(wp.InvalidArgument, match='no LoRA adapter "absent"'):
            Client(server.address, url, adapter="absent").update(1)
        client = Client(server.address, url, adapter="policy")
        for step in (1, 2, 3):
            for parameter in (each for each in trainer.parameters() if each.requires_grad):
                parameter.data += 0.01 * torch.randn(parameter.shape)
            done = client.update(publisher.publish(trainer, step).sequence)
            assert (len(done.proof.proved), done.proof.reloaded, done.was_complete) == (
                28,
                [],
                False,
            )
            assert server.logprobs(model="policy") not in [base, *seen]
            seen.append(server.logprobs(model="policy"))
            if step == 2:  # The other adapter takes the only slot.
                assert server.logprobs(model="other") == seen[0]
        assert answers(server) == base
        with pytest.raises(wp.SchemaMismatch, match="adapter"):
            Client(server.address, Run(model, folder / "whole").url, adapter="policy").update(1)
    wp.sync(url, folder / "last")
    with Vllm(model, *options, f"policy={folder}/last") as server:
        server.logprobs(model="policy")
        assert server.logprobs(model="policy") == seen[-1]
