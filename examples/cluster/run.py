"""Trains on a small cluster while each of its parts is killed in turn, then checks and plots it."""

import argparse
import signal
import sys
import uuid
from pathlib import Path
from typing import Any

import requests

import checks
import parts
import plot
import weightpulse
from cluster import Cluster
from rollouts import is_ready

PROMPTS = ["What is 17 + 25?", "The capital of France is", "Count to ten: 1, 2,"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, store = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--model", type=Path, required=True, help="the folder of a causal language model")
    add("--folder", type=Path, required=True, help="a new folder for logs, checkpoints and plot")
    store("--url", help="an empty folder or s3:// prefix (default: `stream` in the folder)")
    store("--seaweedfs", metavar="WEED", help="run this SeaweedFS as an S3 store, and kill it too")
    add("--vllm", default="vllm", help="the command that runs vLLM")
    add("--gpus", nargs=4, metavar="GPU", help="two for the trainer, and one for each server")
    add("--calm", type=int, default=5, help="the steps before each kill, and after the last")
    add("--outage", type=float, default=45, help="the seconds that relay and store stay down")
    add("--staleness", type=int, default=2, help="how many steps old a rollout may be")
    add("--lr", type=float, default=1e-5)
    options = parser.parse_args()
    if not (options.model / "config.json").exists():
        parser.error(f"{options.model} is not the folder of a model")
    if options.folder.exists():
        parser.error(f"{options.folder} exists already, and each run needs a new folder")
    options.folder.mkdir(parents=True)
    options.url = options.url or str(options.folder / "stream")
    return options


def train_through_kills(cluster: Cluster, calm: int, outage: float) -> None:
    cluster.train_for(2)  # The trainer's kill then falls between two checkpoints, and loses steps.
    for part in cluster.parts:
        cluster.train_for(calm)
        # Trainer and servers take long enough to start. The others would be back unnoticed.
        is_quick = part is cluster.relay or part in cluster.stores
        cluster.kill_and_restart(part, outage if is_quick else 0)
    cluster.train_for(calm)
    cluster.finish_training()


def logprobs(server: parts.Part) -> list[Any]:
    """One request at a time and no cached prefix, since either would change the rounding."""
    answers = []
    for prompt in PROMPTS:
        request: dict[str, Any] = {"prompt": prompt, "cache_salt": uuid.uuid4().hex}
        request |= {"max_tokens": 16, "ignore_eos": True, "temperature": 0, "logprobs": 5}
        response = requests.post(f"{server.address}/v1/completions", json=request, timeout=300)
        response.raise_for_status()
        answers.append(response.json()["choices"][0]["logprobs"])
    return answers


def compare_with_fresh_start(cluster: Cluster, newest: int) -> list[checks.Finding]:
    """The fresh server reads the trainer's own checkpoint, and runs without weightpulse."""
    answers = {}
    for server in cluster.servers:
        own = logprobs(server)
        weightpulse.vllm.Client(server.address).update(newest - 1)
        answers[server.name] = own, logprobs(server)
        server.kill()
    fresh = parts.server(cluster.options, 1, cluster.options.folder / "final", url=None)
    cluster.parts.append(fresh)
    fresh.start()
    cluster.wait(fresh.name, lambda: is_ready(fresh.address))
    expected = logprobs(fresh)
    return [checks.same_logprobs(name, own, expected, old) for name, (own, old) in answers.items()]


def main() -> None:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # So that the parts end too.
    print(f"Starting the cluster. Its logs are in {options.folder}", flush=True)
    with Cluster(options) as cluster:
        train_through_kills(cluster, options.calm, options.outage)
        versions = {each.sequence: each for each in weightpulse.inspect(options.url).versions}
        cluster.await_servers(max(versions))
        cluster.stop_recording()
        plot.draw(journal := cluster.journal, versions, options.folder / "cluster.png")
        findings = compare_with_fresh_start(cluster, max(versions))
    findings += [
        checks.only_kills_fail_requests(journal),
        checks.staleness_is_bounded(journal.read("step"), versions, options.staleness),
    ]
    for holds, finding in findings:
        print("ok    " if holds else "FAILED", finding)
    for server in cluster.servers:
        print(checks.standstill(journal, server.name))
    print(f"The plot is {options.folder / 'cluster.png'}")
    sys.exit(0 if all(holds for holds, _ in findings) else 1)


if __name__ == "__main__":
    main()
