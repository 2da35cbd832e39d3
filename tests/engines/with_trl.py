"""TRL's trainers against a real vLLM."""

import collections
import runpy
import sys
from types import SimpleNamespace

import peft
import pytest
import torch
import trl
from accelerate import Accelerator
from datasets import Dataset

import weightpulse as wp
from engines.probe import sum_of_bits
from support.programs import ROOT


def holds(engine, named_tensors):
    return engine.probe("probe_sum") == [[sum_of_bits(tensor for _, tensor in named_tensors)]]


def build(engine, model, url, reward, use_vllm=True, **more):
    config = trl.GRPOConfig(
        f"{url}.out",
        max_steps=3,
        learning_rate=1e-4,
        max_completion_length=4,
        use_cpu=True,
        save_strategy="no",
        use_vllm=use_vllm,
        vllm_mode="server",
        vllm_server_base_url=engine.address,
    )
    options = {name: more.pop(name, None) for name in ("worker", "quantize")}
    kind = wp.trl.use(trl.GRPOTrainer, url, dtype="bfloat16", **options)
    return kind(
        str(model),
        reward,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["1 + 1 ="] * 16}),
        **more,
    )


def train(engine, model, url, **more):
    checks = []

    def reward(completion_ids, **_):
        checks.append(holds(engine, trainer.vllm_generation._iter_named_params()))
        return [float(ids[0] % 7) for ids in completion_ids]

    trainer = build(engine, model, url, reward, **more)
    trainer.train()
    assert checks == [True] * 3
    assert len({version.digest for version in wp.inspect(url).versions}) == 4
    assert holds(engine, trainer.vllm_generation._iter_named_params())
    assert trainer.published.bytes < trainer.published.dense_bytes / 2


def train_quantized(engine, model, rollout, url):
    def reward(completion_ids, **_):
        return [float(ids[0] % 7) for ids in completion_ids]

    trainer = build(engine, model, url, reward, quantize=rollout)
    trainer.train()
    digests = [version.digest for version in wp.inspect(url).versions]
    last = wp.Publisher("memory://last", quantize=rollout).publish(trainer.model, 0)
    assert (digests[0], digests[-1], len(set(digests))) == (wp.digest(rollout), last.digest, 4)
    proof = wp.vllm.Client(engine.address, url).update(4).proof
    assert (engine.version(), proof.reloaded, proof.unused) == ("4", [], [])


def train_asynchronously(engine, model, url):
    """The real trainer needs a GPU to start, so only its methods that sync are run."""
    waits = []

    class Unstarted(trl.AsyncGRPOTrainer):
        def __init__(self):
            self.model = trl.trainer.utils.create_model_from_path(str(model), device_map=None)
            self.accelerator, self.state = Accelerator(cpu=True), SimpleNamespace(global_step=0)
            self.vllm_client = SimpleNamespace(
                server_url=engine.address, wait_for_server_ready=lambda: waits.append(True)
            )
            self._lora_sync = self._init_lora_sync(self.model)
            self.model_version, self.rollout_worker = 0, None
            self._metrics = {"train": collections.defaultdict(list)}

    trainer = wp.trl.use(Unstarted, url, dtype="bfloat16")()
    for version in (1, 2):
        torch.nn.init.normal_(trainer.model.model.norm.weight)
        trainer._sync_weight()
        assert trainer.model_version == len(waits) == version
        assert holds(engine, trainer.model.named_parameters())


def train_against(engine, model, folder):
    train(engine, model, folder / "full")
    train(
        engine,
        model,
        folder / "lora",
        peft_config=peft.LoraConfig(),
        worker={"host_copy": folder / "trl-copy"},
    )
    train_asynchronously(engine, model, folder / "async")
    with pytest.raises(wp.InvalidArgument, match="PublishCallback"):
        build(engine, model, folder / "none", len, use_vllm=False)
    doomed = build(engine, model, folder / "doomed", len, worker={"trust": folder / "missing.pub"})
    with pytest.raises(wp.Error, match='no "trust"'):
        doomed.train()
    assert not engine.call("is_paused")["is_paused"]
    sys.argv[1:] = [
        str(folder / "example"),
        f"--model={model}",
        "--steps=2",
        f"--server={engine.address}",
    ]
    runpy.run_path(ROOT / "examples/trl_grpo.py")
    assert engine.version() == "3"
