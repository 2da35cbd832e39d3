"""What several tests of on_servers/ ask of a real server. Each check leaves its first weights."""

import re
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import safetensors.torch

import weightpulse as wp
from engines.run import Run
from support.engines import PROMPT, Sglang, Vllm
from support.programs import ROOT, wait_for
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

    server.probe("probe_fail", 1000, rank)
    with pytest.raises(wp.IoError, match=r"fault that the test made.*stays paused"):
        client.update(run.step(), complete=True)
    assert (server.answers("health"), server.version()) == (503, "unproved")
    assert server.answers(*server.request(1, PROMPT)) == 503
    # With nobody calling, the server returns to the version that it was pinned to.
    server.probe("probe_fail", 0, rank)
    server.await_version(done.info.version.sequence)
    assert (server.answers("health"), server.logprobs()) == (200, fresh)
    server.probe("probe_fail", 1, rank)
    assert Client(server.address, run.url).update(run.go_back(), complete=True).was_complete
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

    server.call("sleep?level=2", {})
    wait_for(lambda: server.answers("health") == 503)
    server.probe("probe_flip", QKV, rank)  # A GPU would have lost all of its weights.
    server.call("wake_up", {})
    wait_for(lambda: server.answers("health") == 200)
    assert server.logprobs() == fresh


def leaves_a_pause_alone(server, run, client, fresh):
    """Whoever paused the server resumes it. The request waits, and gets the new weights."""
    client.update(run.step())
    is_vllm = isinstance(server, Vllm)
    server.call(*("pause?mode=keep", {}) if is_vllm else ("pause_generation", {"mode": "in_place"}))
    with ThreadPoolExecutor() as pool:
        request = pool.submit(server.logprobs)
        try:
            client.update(run.go_back())
            was_paused = not wait([request], timeout=1).done
        finally:
            server.call(
                "resume" if is_vllm else "continue_generation", {"torch_empty_cache": False}
            )
    assert (was_paused, request.result()) == (True, fresh)


def by_the_routes_for_backends(server, run, fresh):
    """These routes reach the methods that a trainer calls on Ray actors."""

    def send(sequence, **more):
        call = {"settings": {"url": str(run.url)}, "sequence": sequence, **more}
        server.call("start_weight_update", {})
        try:
            server.call("update_weights", {"update_info": call})
        finally:
            server.call("finish_weight_update", {})

    with pytest.raises(urllib.error.HTTPError):
        send(99, timeout=2)
    for publish in (run.step, run.go_back):
        send(publish())
        assert (server.logprobs() == fresh) == (publish == run.go_back)


def by_the_trainer_engine(server, model, folder, fresh):
    """Two ranks take the server away from its first weights, and a second job takes it back."""
    launch = [ROOT / "build/vllm/bin/python", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    program = ["--master-addr=127.0.0.1", "-m", "engines.vllm_trainer", server.address, model]
    subprocess.run([*launch, *program, folder / "trainer"], check=True, timeout=600)
    assert (server.version(), answers(server)) == ("11", fresh)
