"""All that one small server of each engine can show. Each test leaves it with its first weights."""

import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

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
from engines.run import Run, save_model
from support.engines import Vllm
from support.programs import CLI, ROOT, cli, cli_json, running, wait_for
from weightpulse.vllm import Client

TOKEN = "the-operators-own"


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def model(engine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if engine == "sglang":
        return save_model("tied", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder)
    return save_model("tied", folder, vocab_size=len(tokenizer), hidden_size=32)


@pytest.fixture(scope="module")
def server(engine, model):
    options = [*Vllm.PLUGIN, "--logprobs-mode", "processed_logprobs"] if engine == "vllm" else []
    assert " ".join(options[-2:]) in (ROOT / "examples/trl_grpo.py").read_text()
    with ENGINES[engine](model, *options, WEIGHTPULSE_TOKEN=TOKEN) as started:
        yield started


@pytest.fixture(scope="module")
def fresh(server):
    return answers(server)


@pytest.fixture
def run(model, folder):
    return Run(model, folder / "run")


@pytest.fixture
def client(server, run, fresh):
    connected = Client(server.address, run.url, api_key=server.key)
    connected.update(1)
    return connected


def only(name):
    return pytest.mark.only_engine(name)


def test_a_stream_that_does_not_fit_is_refused(server, model, folder, fresh):
    refuses_what_does_not_fit(server, model, folder, fresh)


@pytest.mark.parametrize("codec", ["relative", "absolute"])
def test_it_follows_in_place(server, model, folder, fresh, codec):
    follows(server, model, folder / "run", fresh, codec)


def test_it_serves_through_bad_downloads(server, run, client, fresh):
    serves_through_bad_downloads(server, run, client, fresh)


@only("vllm")
def test_it_recovers_from_damage_failures_and_sleep(server, run, client, fresh):
    recovers(server, run, client, fresh)


def test_it_never_ends_a_pause_of_somebody_else(server, run, client, fresh):
    leaves_a_pause_alone(server, run, client, fresh)


def test_a_url_that_a_call_names_gets_no_credentials(server, run, folder, fresh):
    with wp.Server(run.url, token=TOKEN) as guarded, pytest.raises(wp.StoreError, match="401"):
        Client(server.address, guarded.url, api_key=server.key).update(1)
    for name in ("host_copy", "downloads", "trust", "name"):
        with pytest.raises(wp.TrustError, match=name):
            Client(server.address, run.url, api_key=server.key, **{name: folder}).update(1)


@only("sglang")
def test_a_reload_spares_frozen_layers(server, model, folder, fresh):
    frozen = Run(model, folder / "frozen", without="layers.0.mlp")
    client = Client(server.address, frozen.url, api_key=server.key, frozen="*.0.mlp.*")
    for publish in (frozen.step, frozen.go_back):
        client.update(publish(), complete=True)
    assert server.logprobs() == fresh


@only("sglang")
def test_a_missing_key_is_named(server, run):
    with pytest.raises(wp.IoError, match="API key"):
        Client(server.address, run.url).update(1)


@only("sglang")
def test_a_released_server_stays_paused(server, run, client, fresh):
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


def test_it_takes_another_run(server, run, client, fresh):
    """At the same URL, and with no version that the server holds."""
    client.update(run.step())
    shutil.rmtree(run.url)
    run.publisher = wp.Publisher(run.url, codec="absolute", background=False)
    assert client.update(run.step()).was_complete
    assert not client.update(run.go_back()).was_complete
    assert server.logprobs() == fresh


def test_it_obeys_the_command(server, run, folder, fresh):
    (folder / "key").write_text(f"{server.key or 'unused'}\r\n")
    command = ["update", run.url, server.address, "--api-key-file", folder / "key"]
    sequence = run.step()
    result = cli_json(*command)
    assert (result["sequence"], result["proved"]) == (sequence, len(run.first))
    assert "paused 0 ms" in cli(*command).stdout
    with running(CLI, *command, "--follow", stdout=subprocess.PIPE) as follower:
        assert f"version {sequence} " in follower.stdout.readline()
        sequence = run.go_back()
        assert f"version {sequence} " in follower.stdout.readline()
        assert (server.version(), server.logprobs()) == (str(sequence), fresh)


def test_it_takes_a_tag_whose_version_was_pruned(server, run, client, folder, fresh):
    wp.tag(run.url, "first")
    for _ in range(3):
        run.step()
    last = run.publisher.publish(run.weights, 7, anchor=True).sequence
    for _ in range(2):
        wp.prune(run.url, wp.Retention(versions=1, anchors=1, grace=0))
    assert wp.inspect(run.url).versions[0].sequence > 1
    assert client.update(step=7).info.version.sequence == last
    assert answers(server) != fresh
    (folder / "key").write_text(server.key or "unused")
    cli("update", run.url, server.address, "--tag=first", "--api-key-file", folder / "key")
    assert (server.version(), server.logprobs()) == ("1", fresh)


def test_a_reloaded_folder_is_noticed_and_repaired(server, client, model, folder, fresh):
    """The recipes for an engine with no code of ours in it, which then replace what we proved."""
    run = Run(model, folder / "plain", files=model)
    run.step()
    (folder / "key").write_text(server.key or "unused")
    if isinstance(server, Vllm):
        hook = ["--exec", f"{ROOT}/examples/vllm_reload.sh {server.address}"]
    else:
        body = '{"model_path": "{dir}", "weight_version": "{sequence}"}'
        assert body in (ROOT / "docs/engines.md").read_text()
        hook = ["--post", f"{server.address}/update_weights_from_disk", "--post-body", body]
        assert "401" in cli("sync", run.url, folder / "synced", *hook, code=8).stderr
        hook += ["--post-key-file", folder / "key"]
    updates = server.status()["updates"]
    cli("sync", run.url, folder / "synced", *hook)
    wait_for(lambda: server.status()["updates"] > updates)
    assert server.status()["last_update"]["info"]["repaired"]
    assert (server.version(), server.logprobs()) == ("1", fresh)


@only("vllm")
def test_vllms_routes_for_backends(server, run, fresh):
    by_the_routes_for_backends(server, run, fresh)


@only("vllm")
def test_vllms_trainer_engine(server, model, folder, fresh):
    by_the_trainer_engine(server, model, folder, fresh)


@only("vllm")
def test_trl(server, model, folder):
    """It goes last, since training leaves other weights."""
    runpy.run_module("engines.with_trl")["train_against"](server, model, folder)
