"""What several tests of on_servers/ ask of a real server. Each check leaves its first weights."""

import itertools
import re
import subprocess
import time
import urllib.error

import pytest
import safetensors.torch

import weightpulse as wp
from engines.run import Run
from support.engines import Sglang, Vllm
from support.programs import ROOT
from weightpulse.vllm import Client

ENGINES = {"vllm": Vllm, "sglang": Sglang}
K_PROJ = "model.layers.1.self_attn.k_proj.weight"
QKV = "model.layers.1.self_attn.qkv_proj.weight"


def answers(server):
    server.clear_cache()
    return server.logprobs()


def follows(server, model, url, fresh, codec="absolute", hidden="^$", without=None, **options):
    """From a server that holds the first checkpoint, away from it and back.

    `hidden` matches the tensors that cannot be proved.
    """
    run = Run(model, url, codec, without)
    options |= {"frozen": f"*{without}*"} if without else {}
    client = Client(server.address, url, api_key=server.key, **options)
    for steps in (1, 3):
        for _ in range(steps):
            sequence = run.step()
        done = server.while_generating(lambda: client.update(sequence))  # noqa: B023
        assert server.version() == str(sequence)
        assert server.logprobs() != fresh
        assert (done.was_complete, done.info.repaired, done.info.from_anchor) == (False,) * 3
        assert sorted(done.proof.proved + done.proof.reloaded) == sorted(run.first)
        assert bool(done.proof.frozen) == bool(without)
        assert all(re.search(hidden, name) for name in done.proof.reloaded)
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
