"""What is asked of real servers. test_engines.py runs each in a network namespace of its own."""

import itertools
import json
import runpy
import shutil
import subprocess
import sys
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import safetensors.torch
import transformers

import weightpulse as wp
from engines.run import Run, save_model, save_quantized
from support.engines import Sglang, Vllm
from support.programs import CLI, ROOT, cli, cli_json, running, wait_for
from support.recipes import compressed, fp8, int4
from weightpulse.vllm import Client

ENGINES = {"vllm": Vllm, "sglang": Sglang}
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
K_PROJ = "model.layers.1.self_attn.k_proj.weight"
QKV = "model.layers.1.self_attn.qkv_proj.weight"


def answers(server):
    server.clear_cache()
    return server.logprobs()


def follows(server, model, url, fresh, codec="absolute", in_place=True, without=None, **options):
    """From a server that holds the first checkpoint, away from it and back."""
    run = Run(model, url, codec, without)
    client = Client(server.address, url, api_key=server.key, **options)
    for steps in (1, 3):
        for _ in range(steps):
            sequence = run.step()
        done = server.while_generating(lambda: client.update(sequence))  # noqa: B023
        assert server.version() == str(sequence)
        assert server.logprobs() != fresh
        assert (done.was_complete, done.info.repaired) == (not in_place, False)
        assert sorted(done.proof.proved + done.proof.reloaded) == sorted(run.first)
        if in_place:
            assert (done.info.from_anchor, done.proof.reloaded) == (False, [])
    # What the prefix cache holds now is of other weights.
    client.update(run.go_back())
    assert server.logprobs() == fresh
    return run, client


def refuses_what_does_not_fit(server, model, folder, fresh):
    first = safetensors.torch.load_file(model / "model.safetensors")
    for number, (weights, cause) in enumerate(
        [
            ({n: t for n, t in first.items() if n != K_PROJ}, "k_proj"),
            (first | {K_PROJ: first[K_PROJ][:32]}, "k_proj"),
            (first | {K_PROJ: first[K_PROJ].repeat(2, 1)}, "k_proj"),
            ({n.replace("mlp", "ffn"): t for n, t in first.items()}, "ffn"),
        ]
    ):
        url = folder / f"unfit-{number}"
        wp.Publisher(url, codec="absolute", background=False).publish(weights, 0)
        with pytest.raises(wp.SchemaMismatch, match=cause):
            Client(server.address, url, api_key=server.key).update(1)
    assert answers(server) == fresh


def serves_through_bad_downloads(server, run, client, fresh):
    sequence = run.step()
    (newest,) = (run.url / "objects").glob(f"*0{sequence}-*")
    whole = newest.read_bytes()
    newest.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(wp.CorruptData):
        client.update(sequence)
    newest.write_bytes(whole)
    with pytest.raises(wp.NotFound, match="version 99"):
        Client(server.address, run.url, api_key=server.key, timeout=4).update(99)
    assert answers(server) == fresh


def recovers(server, run, client, fresh, rank=0):
    """Needs vLLM's probe."""
    addresses = server.probe("probe_addresses")
    for sequence in (run.go_back(), None):
        server.probe("probe_flip", QKV, rank)
        done = client.update(sequence or int(server.version()))
        assert (done.info.repaired, done.was_complete) == (True, False)
        assert server.logprobs() == fresh

    server.probe("probe_fail", 2, rank)
    with pytest.raises(wp.IoError, match=r"fault that the test made.*stays paused"):
        client.update(run.step(), complete=True)
    assert (server.call("is_paused")["is_paused"], server.version()) == (True, "unproved")
    server.probe("probe_fail", 1, rank)
    assert Client(server.address, run.url, threads=1).update(run.go_back()).was_complete
    assert server.logprobs() == fresh
    assert server.probe("probe_addresses") == addresses

    server.probe("probe_balance_experts", True)
    with pytest.raises(wp.InvalidArgument, match="expert load balancing"):
        client.update(run.step())
    server.probe("probe_balance_experts", False)
    for connector in ("ExampleConnector", "MultiConnector", ""):
        server.probe("probe_connect", connector)
        if connector:
            with pytest.raises(wp.InvalidArgument, match="ExampleConnector has no reset_cache"):
                client.update(run.step())
    server.call("sleep", {})
    with pytest.raises(wp.Conflict, match="asleep"):
        client.update(run.step())
    server.call("wake_up?tags=weights", {})
    client.update(run.go_back())
    assert server.call("is_paused")["is_paused"], "its KV cache is still asleep"
    server.call("wake_up", {})
    assert server.logprobs() == fresh


def leaves_a_released_sglang_paused(server, run, client, fresh):
    server.call("release_memory_occupation", {"tags": ["kv_cache"]})
    server.call("pause_generation", {"mode": "retract"})
    client.update(run.step())
    client.update(run.go_back())
    with ThreadPoolExecutor() as pool:
        request = pool.submit(server.logprobs)
        was_paused = not wait([request], timeout=2).done
        server.call("resume_memory_occupation", {"tags": ["kv_cache"]})
        server.call("continue_generation", {"torch_empty_cache": False})
    assert (was_paused, request.result()) == (True, fresh)


def takes_another_run(server, run, client, fresh):
    """At the same URL, and with no version that the server holds."""
    client.update(run.step())
    shutil.rmtree(run.url)
    run.publisher = wp.Publisher(run.url, codec="absolute", background=False)
    assert client.update(run.step()).was_complete
    assert not client.update(run.go_back()).was_complete
    assert server.logprobs() == fresh


def obeys_the_command(server, run, folder, fresh):
    (folder / "key").write_text(f"{server.key or 'unused'}\r\n")
    command = ["update", run.url, server.address, "--api-key-file", folder / "key"]
    sequence = run.step()
    result = cli_json(*command)
    assert (result["sequence"], result["proved"]) == (sequence, len(run.first))
    assert "paused 0 ms" in cli(*command).stdout
    with running(CLI, *command, "--follow", stdout=subprocess.DEVNULL):
        sequence = run.go_back()
        wait_for(lambda: server.version() == str(sequence))
        assert server.logprobs() == fresh


def reloads_a_folder(server, model, folder, fresh):
    """The recipes for an engine with no code of ours in it, which then replace what we proved."""
    run = Run(model, folder / "plain", files=model)
    run.step()
    if isinstance(server, Vllm):
        hook = ["--exec", f"{ROOT}/examples/vllm_reload.sh {server.address}"]
    else:
        body = '{"model_path": "{dir}", "weight_version": "{sequence}"}'
        assert body in (ROOT / "docs/engines.md").read_text()
        hook = ["--post", f"{server.address}/update_weights_from_disk", "--post-body", body]
        assert "401" in cli("sync", run.url, folder / "synced", *hook, code=8).stderr
        hook += ["--post-key-file", folder / "key"]
    cli("sync", run.url, folder / "synced", *hook)
    assert server.logprobs() != fresh


def everything(folder, engine):
    """All that one small server can show."""
    sizes, options = {}, []
    if engine == "vllm":
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
        tokenizer.save_pretrained(folder / "model")
        sizes = {"vocab_size": len(tokenizer), "hidden_size": 32}
        options = [*Vllm.PLUGIN, "--logprobs-mode", "processed_logprobs"]
        assert " ".join(options[-2:]) in (ROOT / "examples/trl_grpo.py").read_text()
    model = save_model("tied", folder / "model", **sizes)
    with ENGINES[engine](model, *options) as server:
        fresh = answers(server)
        refuses_what_does_not_fit(server, model, folder, fresh)
        follows(server, model, folder / "relative", fresh, "relative")
        run, client = follows(server, model, folder / "absolute", fresh)
        serves_through_bad_downloads(server, run, client, fresh)
        if engine == "vllm":
            recovers(server, run, client, fresh)
        else:
            frozen = Run(model, folder / "frozen", without="layers.0.mlp")
            for publish in (frozen.step, frozen.go_back):
                Client(server.address, frozen.url, api_key=server.key).update(
                    publish(), complete=True
                )
            assert server.logprobs() == fresh
            with pytest.raises(wp.IoError, match="API key"):
                Client(server.address, run.url).update(1)
            leaves_a_released_sglang_paused(server, run, client, fresh)
        takes_another_run(server, run, client, fresh)
        obeys_the_command(server, run, folder, fresh)
        sequence = int(server.version())
        client.update(sequence)
        reloads_a_folder(server, model, folder, fresh)
        assert client.update(sequence).info.repaired
        assert server.logprobs() == fresh
        if engine == "vllm":
            by_the_trainer_engine(server, model, folder, fresh)
            runpy.run_module("engines.with_trl")["train_against"](server, model, folder)


def two_ranks(folder, engine, family, adapter="EXTENSION", *options):
    kind, model = ENGINES[engine], save_model(family, folder / "model")
    with kind(model, *getattr(kind, adapter), *(options or [kind.RANKS, 2])) as server:
        fresh = answers(server)
        if not options:
            refuses_what_does_not_fit(server, model, folder, fresh)
            Run(model, folder / "no-copy", "relative")
            with pytest.raises(wp.InvalidArgument, match="host_copy"):
                Client(server.address, folder / "no-copy", api_key=server.key).update(1)
        follows(server, model, folder / "relative", fresh, "relative", host_copy=folder / "copy")
        run, client = follows(server, model, folder / "absolute", fresh)
        serves_through_bad_downloads(server, run, client, fresh)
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


def by_the_routes_for_backends(server, run, fresh):
    def download(sequence):
        order = {"settings": {"url": str(run.url)}, "sequence": sequence}
        server.call("init_weight_transfer_engine", {"init_info": order})

    started = time.monotonic()
    with pytest.raises(urllib.error.HTTPError):
        download(99)
    assert time.monotonic() - started < 30
    for is_damaged, publish in itertools.product((False, True), (run.step, run.go_back)):
        download(sequence := publish())
        if is_damaged:  # Only the proof after the write can see it.
            server.probe("probe_flip", QKV, 0)
        server.call("pause?mode=keep", {})
        server.call("start_weight_update", {})
        server.call("update_weights", {"update_info": {"sequence": sequence}})
        server.call("finish_weight_update", {})
        server.call("resume", {})
        assert (server.logprobs() == fresh) == (publish == run.go_back)


def by_the_trainer_engine(server, model, folder, fresh):
    """Two ranks take the server away from its first weights, and a second job takes it back."""
    launch = [ROOT / "build/vllm/bin/python", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    program = ["--master-addr=127.0.0.1", "-m", "engines.vllm_trainer", server.address, model]
    subprocess.run([*launch, *program, folder / "trainer"], check=True, timeout=600)
    assert (server.version(), answers(server)) == ("11", fresh)


def one_rank(folder, engine, family, *options):
    kind, model = ENGINES[engine], save_model(family, folder / "model")
    with kind(model, *kind.EXTENSION, *options) as server:
        follows(server, model, folder / "run", answers(server), "relative")


def hybrid(folder, family):
    """Their loaders do more than copy. With no kernels to run them, vLLM's checksums must do."""
    model = save_model(family, folder / "model")
    with Vllm(model, *Vllm.EXTENSION, "--no-enable-prefix-caching") as server:
        fresh = server.call("weight_checker", {"action": "checksum"})["checksums"]
        run = Run(model, folder / "run", "relative")
        for publish in (run.step, run.step, run.go_back):
            done = Client(server.address, run.url).update(publish())
            assert (done.was_complete, done.info.from_anchor) == (False, False)
            assert all(name.endswith("A_log") for name in done.proof.reloaded), done.proof
            assert any("conv1d" in name for name in done.proof.proved)
            held = server.call("weight_checker", {"action": "compare", "baseline": fresh})
            assert held["match"] == (publish == run.go_back)


def rearranged(folder, family):
    model = save_model(family, folder / "model")
    with Vllm(model, *Vllm.EXTENSION, SHIM_PACKED=1) as server:
        fresh = answers(server)
        if family == "dense":
            refuses_what_does_not_fit(server, model, folder, fresh)
            follows(server, model, folder / "run", fresh, "relative", in_place=False)
            return
        # vLLM packs experts only at its start, so its own reload would leave them wrong.
        sequence = Run(model, folder / "run").step()
        for threads in (1, 2):
            with pytest.raises(wp.UnsupportedFormat, match="restart it"):
                Client(server.address, folder / "run", threads=threads).update(sequence)
        assert (server.call("is_paused")["is_paused"], server.version()) == (True, "unproved")


def frozen_experts(folder):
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
                Client(server.address, folder / name).update(1)


def same_version(folder):
    """Data-parallel MoE engines meet at each step, so neither may wait for the other elsewhere."""
    model = save_model("moe", folder / "model")
    options = [*Vllm.EXTENSION, "--data-parallel-size", 2]
    with Vllm(model, *options, SHIM_HOPPER="skewed_engines") as server:
        run = Run(model, folder / "run")
        client = Client(server.address, run.url, timeout=60)
        client.update(sequence := run.step())
        repeats = server.while_generating(lambda: [client.update(sequence) for _ in range(10)], 600)
        assert [each.pause for each in repeats] == [0] * 10


def from_nothing(folder, family):
    """MLA derives parameters that no checkpoint has. vLLM's checksums stand in for its kernels."""
    model = save_model(family, folder / "model")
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


def quantized(folder, recipe, family, how, *options):
    """A BF16 trainer, and a server that starts from its rollout checkpoint."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    model = save_model(family, folder / "model", **sizes, moe_intermediate_size=256)
    rollout = save_quantized(model, RECIPES[recipe], folder / "rollout")
    variables = {
        "SHIM_QUANTIZED": 1,
        "VLLM_CPU_INT4_W4A8": 0,
        "SHIM_PACKED": how == "packed" or None,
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
            assert done.was_complete == (how != "in_place")
            if how == "in_place":
                # The loader widens the scales of compressed-tensors.
                cast = [name for name in run.first if "proj" in name and recipe == "fp8_compressed"]
                assert (done.info.from_anchor, len(done.proof.reloaded)) == (False, len(cast))
        last = answers(server)
    wp.sync(run.url, folder / "synced")
    with Vllm(folder / "synced", *options, **variables) as server:
        assert answers(server) == last


def packed_by_sglang(folder):
    """FP8 by channel, whose parameters SGLang replaces with ones that have no loader."""
    by_token = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    recipe = compressed("float-quantized", by_token, num_bits=8, type="float", strategy="channel")
    model = save_model("dense", folder / "model")
    rollout = save_quantized(model, recipe, folder / "rollout")
    with Sglang(rollout, SHIM_QUANTIZED=1) as server:
        before = server.version()
        run = Run(model, folder / "run", quantize=rollout)
        with pytest.raises(wp.UnsupportedFormat, match="once it has packed it"):
            Client(server.address, run.url, api_key=server.key).update(run.step())
        assert server.version() == before


def quantized_trl(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = save_model("tied", folder / "model", vocab_size=len(tokenizer), head_dim=64)
    rollout = save_quantized(model, fp8(), folder / "rollout")
    for each in (model, rollout):
        tokenizer.save_pretrained(each)
    options = [*Vllm.EXTENSION, "--logprobs-mode", "processed_logprobs"]
    with Vllm(rollout, *options, SHIM_QUANTIZED=1) as server:
        train = runpy.run_module("engines.with_trl")["train_quantized"]
        train(server, model, rollout, folder / "run")


def restart(folder):
    """Two engines follow one signed stream, which their operator has fixed."""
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


def no_adapter(folder):
    model = save_model("dense", folder / "model")
    Run(model, folder / "run")
    for server in (Vllm(model), Sglang(model, WEIGHTPULSE_WORKER=None)):
        with server:
            with pytest.raises(wp.InvalidArgument, match="no weightpulse adapter"):
                Client(server.address, folder / "run", api_key=server.key).update(1)
            assert server.logprobs()


if __name__ == "__main__":
    globals()[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])
    print("passed")
