"""The vLLM adapters against an engine, by either route and either codec."""

import itertools
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from engine import WRITES, Engine

import weightpulse as wp
from support.programs import ROOT, running, wait_for
from weightpulse.vllm import Client


def follow(engine, model, url, codec, host_copy):
    weights = {name: p.detach() for name, p in model.named_parameters()}
    publisher = wp.Publisher(url, dtype="bfloat16", codec=codec)
    client = Client(engine.address, url, host_copy=host_copy)

    def step():
        for name, tensor in weights.items():
            if "layers.1" in name:
                tensor.view(-1)[torch.randint(tensor.numel(), (3,))] += 0.5
        engine.collective_rpc("take_loaded")
        engine.events.clear()
        return publisher.publish(model.state_dict(), 0).sequence

    def was_complete():
        return any("layers.0" in name for name in engine.collective_rpc("take_loaded")[1])

    for number in range(3):
        client.update(step())
        order = [
            event
            for event in engine.events
            if event in {"pause", "reset encoder", "reset", "resume", *WRITES}
        ]
        assert engine.events[0] != "pause"
        assert [order[0], *order[2:]] == ["pause", "reset encoder", "reset", "resume"]
        assert was_complete() == (number == 0)
        assert engine.holds(weights)
    step()
    client.update(step())
    assert not was_complete()
    assert engine.holds(weights)

    engine.collective_rpc("discard")
    client.update(step())
    assert engine.holds(weights)

    # The sparse loader cannot carry a NaN.
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] = torch.nan
    client.update(step())
    assert was_complete()
    weights["model.layers.1.mlp.up_proj.weight"][-1, -1] = 0
    client.update(step())
    assert engine.holds(weights)

    served = {name: tensor.clone() for name, tensor in weights.items()}
    sequence = step()
    (newest,) = (url / "objects").glob(f"*0{sequence}-*")
    whole = newest.read_bytes()
    newest.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(wp.Error):
        client.update(sequence)
    assert "pause" not in engine.events
    assert engine.holds(served)
    newest.write_bytes(whole)

    engine.collective_rpc("fail", args=[[MemoryError()]])
    client.update(step())
    assert engine.holds(weights)
    engine.collective_rpc("fail", args=[2 * [MemoryError()]])
    with pytest.raises(wp.Error, match="stays paused"):
        client.update(step())
    assert engine.is_paused
    client.update(step())
    assert not engine.is_paused
    assert engine.holds(weights)

    shutil.rmtree(url)
    publisher = wp.Publisher(url, dtype="bfloat16", codec=codec)
    client.update(step())
    assert engine.holds(weights)

    engine.collective_rpc("use_kernel", args=["FLASHINFER_CUTLASS"])
    client = Client(engine.address, url, host_copy=host_copy, threads=1)
    for _ in range(2):
        client.update(step())
        assert was_complete()
    engine.collective_rpc("use_kernel", args=["TRITON"])


def reload_from_disk(engine, model, folder):
    """The recipe for a vLLM with no code of ours in it."""
    torch.nn.init.normal_(model.model.norm.weight)
    weights = dict(model.named_parameters())
    wp.Publisher(folder / "plain", dtype="bfloat16", files=folder / "model").publish(weights, 0)
    engine.events.clear()
    command = [
        "sync",
        folder / "plain",
        folder / "synced",
        "--follow",
        "--exec",
        f"{ROOT}/examples/vllm_reload.sh {engine.address}",
    ]
    with running(sys.argv[2], *command):
        wait_for(lambda: "resume" in engine.events)
    assert engine.events == ["pause", "reload_weights", "reset", "resume"]
    assert engine.holds(weights)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.Qwen2ForCausalLM(config)
    model.save_pretrained(folder / "model")
    engine = Engine(folder / "model")
    for engine.backend, codec in itertools.product(
        ["nccl", "weightpulse"], ["relative", "absolute"]
    ):
        url = folder / f"{engine.backend}-{codec}"
        follow(engine, model, url, codec, f"{url}.copy" if codec == "relative" else None)
    reload_from_disk(engine, model, folder)
    engine.backend, engine.replicas = "nccl", 2
    with pytest.raises(wp.InvalidArgument, match="use the plug-in"):
        Client(engine.address, url).update(1)
    print("passed")
