"""Whatever an engine makes of its weights, they are patched in place and proved.

The engine's conversions are its own, except where they are native code, which a CPU build would
bring: tests/engines/cpu then has a packing of the same kind.
"""

import os
import re
from dataclasses import dataclass, field

import pytest
import safetensors.torch

import weightpulse as wp
from engines.checks import answers
from engines.run import Run, save_model, save_quantized
from support.engines import Sglang, Vllm
from support.programs import wait_for
from support.recipes import COMPRESSED, fp8, int4
from weightpulse.vllm import Client

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "moe_intermediate_size": 256}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}
EXPERTS = "model.layers.1.mlp.experts.routed_experts.w13_weight"
MLP = "model.layers.1.mlp.down_proj.weight"


@dataclass
class Layout:
    family: str
    damaged: str  # A parameter that the engine rearranges.
    variables: dict = field(default_factory=dict)
    recipe: dict | None = None
    options: tuple = ()
    needs_copy: bool = True


PERMUTED = {"SHIM_HOPPER": "permuted_experts"}
QUANTIZED = {"SHIM_QUANTIZED": 1, "VLLM_CPU_INT4_W4A8": 0}
LAYOUTS = {
    "permuted": Layout("moe", EXPERTS, PERMUTED, needs_copy=False),
    "permuted_on_two": Layout("moe", EXPERTS, PERMUTED, options=("--tensor-parallel-size", 2)),
    "requantised": Layout("dense", MLP, QUANTIZED | {"SHIM_HOPPER": "requantised"}, fp8()),
    "int4": Layout("dense", f"{MLP}_packed", QUANTIZED, int4(), needs_copy=False),
    "mxfp4": Layout("gpt-oss", EXPERTS, QUANTIZED, MXFP4),
    "mla": Layout("mla", "model.layers.1.self_attn.kv_b_proj.weight", needs_copy=False),
    "quantised_at_load": Layout("dense", MLP, QUANTIZED, options=("-q", "fp8_per_block")),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(folder, name):
    layout = LAYOUTS[name]
    model = save_model(layout.family, folder / "model", **WIDE if layout.family != "mla" else {})
    start = save_quantized(model, layout.recipe, folder / "rollout") if layout.recipe else model
    run = Run(model, folder / "run", "relative", files=start, quantize=layout.recipe and start)
    names = sorted(safetensors.torch.load_file(start / "model.safetensors"))

    with Vllm(start, *Vllm.EXTENSION, *layout.options, **layout.variables) as server:
        client = Client(server.address, run.url)
        seen = [answers(server)]
        addresses = server.probe("probe_addresses")
        server.probe("probe_pretend_graphs")
        for publish in (run.step, run.step, run.go_back, run.step, run.step):
            done = server.while_generating(lambda: client.update(publish()), 60)  # noqa: B023
            assert (done.was_complete, done.info.from_anchor, done.info.repaired) == (False,) * 3
            assert sorted(done.proof.proved) == names
            seen.append(server.logprobs())
        assert [each == seen[0] for each in seen[1:]] == [False, False, True, False, False]
        copies = set(re.findall('keeping a host copy in "(.*)"', server.log(10**7)))
        assert list(map(os.path.exists, copies)) == [True] * layout.needs_copy

        server.probe("probe_flip", layout.damaged, 0)
        done = client.update(done.info.version.sequence)
        assert (done.info.repaired, done.was_complete) == (True, False)
        assert (server.logprobs(), server.probe("probe_addresses")) == (seen[-1], addresses)
    wait_for(lambda: not any(map(os.path.exists, copies)))
    wp.sync(run.url, folder / "synced")
    with Vllm(folder / "synced", *layout.options, **layout.variables) as server:
        assert answers(server) == seen[-1]


@pytest.mark.parametrize(("family", "recipe"), [("dense", "fp8 by channel"), ("mla", None)])
def test_on_sglang(folder, family, recipe):
    """SGLang replaces the one's parameters, and derives tensors from the other's as it loads.

    It can run neither on a CPU, so its own checksums stand in for logprobs.
    """
    model = save_model(family, folder / "model")
    start = save_quantized(model, COMPRESSED[recipe], folder / "rollout") if recipe else model
    run = Run(model, folder / "run", "relative", files=start, quantize=recipe and start)
    names = sorted(safetensors.torch.load_file(start / "model.safetensors"))
    with Sglang(start, SHIM_QUANTIZED=recipe) as server:
        first = server.checksums()
        for publish in (run.step, run.step, run.go_back, run.step, run.step):
            done = Client(server.address, run.url, api_key=server.key).update(publish())
            assert (done.was_complete, done.info.from_anchor) == (False, False)
            assert sorted(done.proof.proved) == names
            assert ((last := server.checksums()) == first) == (publish == run.go_back)
    wp.sync(run.url, folder / "synced")
    with Sglang(folder / "synced", SHIM_QUANTIZED=recipe) as server:
        assert server.checksums() == last
