"""Each test starts servers of its own, for a model or a setting that needs them."""

import json
import runpy

import pytest
import transformers

import weightpulse as wp
from engines.checks import (
    ENGINES,
    answers,
    by_the_routes_for_backends,
    by_the_trainer_engine,
    follows,
    leaves_a_pause_alone,
    recovers,
    refuses_what_does_not_fit,
    serves_through_bad_downloads,
)
from engines.run import Run, save_model, save_quantized
from support.engines import Sglang, Vllm
from support.programs import CLI, cli, running, wait_for
from support.recipes import fp8, int4
from weightpulse.vllm import Client

RECIPES = {
    "fp8": fp8(),
    "fp8_ue8m0": fp8(scale_fmt="ue8m0"),
    "fp8_compressed": {
        "quant_method": "compressed-tensors",
        "config_groups": {"FP8_BLOCK": ["Linear"]},
    },
    "int4": int4(),
    "int4_asymmetric": int4(symmetric=False),
}


@pytest.mark.parametrize(
    ("engine", "family", "adapter", "options"),
    [
        ("vllm", "dense", "EXTENSION", []),
        ("vllm", "moe", "PLUGIN", []),
        ("vllm", "dense", "PLUGIN", ["--data-parallel-size", 2]),
        ("vllm", "dense", "EXTENSION", ["--data-parallel-size", 2]),
        ("vllm", "moe", "EXTENSION", ["--data-parallel-size", 2]),
        ("sglang", "dense", "EXTENSION", ["--tokenizer-worker-num", 2]),
        ("sglang", "dense", "EXTENSION", []),
        ("sglang", "moe", "EXTENSION", []),
    ],
)
def test_two_ranks(folder, engine, family, adapter, options):
    kind, model = ENGINES[engine], save_model(family, folder / "model")
    flags = *getattr(kind, adapter), *(options or [kind.RANKS, 2])
    with kind(model, *flags, SHIM_UNEVEN_COLLECTIVES=1) as server:
        fresh = answers(server)
        if not options:
            refuses_what_does_not_fit(server, model, folder, fresh)
        follows(server, model, folder / "relative", fresh, "relative")
        run, client = follows(server, model, folder / "absolute", fresh)
        serves_through_bad_downloads(server, run, client, fresh)
        leaves_a_pause_alone(server, run, client, fresh)
        if engine == "vllm" and not options:
            recovers(server, run, client, fresh, rank=1)
        if engine == "vllm":
            # Each data-parallel rank must have them.
            assert all(answers(server) == fresh for _ in range(4))
        if adapter == "PLUGIN":
            by_the_routes_for_backends(server, run, fresh)
            by_the_trainer_engine(server, model, folder, fresh)
        if (engine, family) == ("sglang", "moe"):
            fused = transformers.AutoModelForCausalLM.from_pretrained(model).named_parameters()
            wp.Publisher(folder / "fused", codec="absolute", background=False).publish(
                dict(fused), 0
            )
            with pytest.raises(wp.SchemaMismatch, match="experts"):
                Client(server.address, folder / "fused", api_key=server.key).update(1)


@pytest.mark.parametrize(
    ("engine", "family", "options"),
    [
        ("vllm", "llama", []),
        ("vllm", "moe", []),
        ("vllm", "dense", ["--enable-lora"]),
        ("sglang", "moe", []),
    ],
)
def test_one_rank(folder, engine, family, options):
    kind, model = ENGINES[engine], save_model(family, folder / "model")
    with kind(model, *kind.EXTENSION, *options) as server:
        follows(server, model, folder / "run", answers(server), "relative")


@pytest.mark.parametrize("family", ["mamba2", "qwen3.5"])
def test_hybrid_models(folder, family):
    """Their loaders do more than copy. With no kernels to run them, vLLM's checksums must do."""
    model = save_model(family, folder / "model")
    with Vllm(model, *Vllm.EXTENSION, "--no-enable-prefix-caching") as server:
        fresh = server.call("weight_checker", {"action": "checksum"})["checksums"]
        run = Run(model, folder / "run", "relative")
        for publish in (run.step, run.step, run.go_back):
            done = Client(server.address, run.url).update(publish())
            assert (done.was_complete, done.info.from_anchor) == (False, False)
            assert sorted(done.proof.proved) == sorted(run.first)
            held = server.call("weight_checker", {"action": "compare", "baseline": fresh})
            assert held["match"] == (publish == run.go_back)


@pytest.mark.parametrize("family", ["dense", "moe"])
def test_rearranged_layers(folder, family):
    model = save_model(family, folder / "model")
    with Vllm(model, *Vllm.EXTENSION, SHIM_PACKED=1) as server:
        fresh = answers(server)
        if family == "dense":
            refuses_what_does_not_fit(server, model, folder, fresh)
        # oneDNN hides the linear layers. vLLM packs experts at its start, but not when it reloads.
        linear = r"(attn|mlp)\.\w+\.weight"
        follows(server, model, folder / "run", fresh, "relative", hidden=linear)


def test_frozen_experts(folder):
    """The stream leaves out the layers that the engine permutes."""
    model = save_model("moe", folder / "model")
    with Vllm(model, *Vllm.EXTENSION, SHIM_HOPPER="permuted_experts") as server:
        fresh = answers(server)
        server.probe("probe_pretend_graphs")
        run, client = follows(server, model, folder / "run", fresh, without=".experts.")
        client.update(run.go_back(), complete=True)
        assert server.logprobs() == fresh
        Run(model, folder / "half", without="gate_proj")
        Run(model, folder / "down", without="down_proj")
        for name in ("half", "down"):
            with pytest.raises(wp.SchemaMismatch, match="lacks"):
                Client(server.address, folder / name, frozen="*").update(1)


def test_the_same_version_again(folder):
    """Data-parallel MoE engines meet at each step, so neither may wait for the other elsewhere."""
    model = save_model("moe", folder / "model")
    options = [*Vllm.EXTENSION, "--data-parallel-size", 2]
    with Vllm(model, *options, SHIM_HOPPER="skewed_engines") as server:
        run = Run(model, folder / "run")
        client = Client(server.address, run.url, timeout=60)
        client.update(sequence := run.step())
        repeats = server.while_generating(lambda: [client.update(sequence) for _ in range(10)], 600)
        assert [each.pause for each in repeats] == [0] * 10


def test_a_start_from_no_checkpoint(folder):
    """MLA derives parameters that no checkpoint has. vLLM's checksums stand in for its kernels."""
    model = save_model("mla", folder / "model")
    with Vllm(model, "--no-enable-prefix-caching") as server:
        fresh = server.call("weight_checker", {"action": "checksum"})["checksums"]
    with Vllm(model, *Vllm.EXTENSION, "--load-format", "dummy") as server:
        Run(model, folder / "partial", without="layers.1.mlp")
        with pytest.raises(wp.SchemaMismatch, match="no known checkpoint"):
            Client(server.address, folder / "partial").update(1)
        run = Run(model, folder / "run")
        for publish in (run.step, run.go_back):
            Client(server.address, run.url).update(publish())
        assert server.call("weight_checker", {"action": "compare", "baseline": fresh})["match"]


@pytest.mark.parametrize(
    ("recipe", "family", "is_packed", "options"),
    [
        ("fp8_ue8m0", "moe", False, ["--tensor-parallel-size", 2]),
        ("fp8_compressed", "dense", False, []),
        ("fp8", "dense", True, []),
        ("int4_asymmetric", "tied", False, []),
    ],
)
def test_quantized(folder, recipe, family, is_packed, options):
    """A BF16 trainer, and a server that starts from its rollout checkpoint."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    model = save_model(family, folder / "model", **sizes, moe_intermediate_size=256)
    rollout = save_quantized(model, RECIPES[recipe], folder / "rollout")
    variables = {
        "SHIM_QUANTIZED": 1,
        "VLLM_CPU_INT4_W4A8": 0,
        "SHIM_PACKED": is_packed or None,
    }
    with Vllm(rollout, *Vllm.EXTENSION, *options, **variables) as server:
        fresh = answers(server)
        for other in [None, "int4" if recipe != "int4" else "int4_asymmetric"]:
            url = folder / f"as {other}"
            weights = transformers.AutoModelForCausalLM.from_pretrained(model)
            with wp.Publisher(url, codec="absolute", quantize=RECIPES.get(other)) as publisher:
                publisher.publish(weights, 0)
            with pytest.raises(wp.SchemaMismatch):
                Client(server.address, url).update(1)
        assert answers(server) == fresh

        run = Run(model, folder / "run", quantize=rollout)
        client = Client(server.address, run.url)
        for publish in (run.step, run.go_back, run.step, run.step):
            done = server.while_generating(lambda: client.update(publish()))  # noqa: B023
            assert (server.logprobs() == fresh) == (publish == run.go_back)
            assert (done.was_complete, done.info.from_anchor) == (False, False)
            assert done.proof.reloaded == []
        last = answers(server)
    wp.sync(run.url, folder / "synced")
    with Vllm(folder / "synced", *options, **variables) as server:
        assert answers(server) == last


def test_trl_with_a_quantized_server(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = save_model("tied", folder / "model", vocab_size=len(tokenizer), head_dim=64)
    rollout = save_quantized(model, fp8(), folder / "rollout")
    for each in (model, rollout):
        tokenizer.save_pretrained(each)
    options = [*Vllm.EXTENSION, "--logprobs-mode", "processed_logprobs"]
    with Vllm(rollout, *options, SHIM_QUANTIZED=1) as server:
        train = runpy.run_module("engines.with_trl")["train_quantized"]
        train(server, model, rollout, folder / "run")


def test_a_restart(folder):
    """Two engines wait to be told a version of a signed stream, and the command tells them."""
    model = save_model("dense", folder / "model")
    wp.keygen(folder / "keys")
    run = Run(model, folder / "run", sign_key=folder / "keys.key")
    fixed = {"url": str(run.url), "trust": str(folder / "keys.pub")}
    (folder / "worker.json").write_text(json.dumps(fixed))
    variables = {"WEIGHTPULSE_WORKER": folder / "worker.json"}
    first, other = Vllm(model, *Vllm.EXTENSION, **variables), Sglang(model, **variables)
    command = ["update", run.url, first.address, other.address, "--follow"]
    (folder / "key").write_text(other.key)
    command += ["--api-key-file", folder / "key"]
    with running(CLI, *command), other:
        sequence = run.step()
        with first:
            wait_for(lambda: first.version() == other.version() == str(sequence))
            Run(model, folder / "forged").step()
            with pytest.raises(wp.TrustError, match='another "url"'):
                Client(first.address, folder / "forged").update(2)
            assert (
                "other weights" in cli("update", folder / "forged", first.address, code=10).stderr
            )
            before = answers(first)
        with Vllm(model, *Vllm.EXTENSION, port=first.port, **variables) as again:
            wait_for(lambda: again.version() == str(sequence))
            assert again.logprobs() == before


def test_no_adapter(folder):
    model = save_model("dense", folder / "model")
    Run(model, folder / "run")
    for server in (Vllm(model, WEIGHTPULSE_WORKER=None), Sglang(model, WEIGHTPULSE_WORKER=None)):
        with server:
            with pytest.raises(wp.InvalidArgument, match="no weightpulse adapter"):
                Client(server.address, folder / "run", api_key=server.key).update(1)
            assert server.logprobs()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_server_that_cannot_follow_does_not_start(folder, engine):
    model = save_model("dense", folder / "model")
    Run(save_model("moe", folder / "other"), folder / "unfit")
    following = {"url": folder / "unfit", "follow": True}
    cases = [
        ({"settings": following | {"folow": True}}, 'unknown field "folow"'),
        ({"settings": following | {"trust": folder / "lost.pub"}}, "lost.pub"),
        ({"settings": following}, "so it ends"),
    ]
    if engine == "vllm":
        cases.append(({"settings": following, "VLLM_PLUGINS": None}, "VLLM_PLUGINS=weightpulse"))
    for options, cause in cases:
        server = ENGINES[engine](model, **options)
        assert server.exit_status() != 0
        server.kill()
        assert cause in server.log(10**6)
