"""GRPO on a real language model, with two workers kept bit-identical by weightpulse.

The trainer holds FP32 master weights and publishes BF16 after every step. The workers generate
the rollouts in their own processes, and the second one joins late.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from torch.cuda import is_available as has_gpu

import weightpulse
from grpo import train_step
from task import make_problem
from worker import Report, sha256, work

DEFAULT_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
WORKERS = 2
PROMPTS_PER_STEP = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model: a Hugging Face name or a folder")
    parser.add_argument(
        "--device", default="cpu", help="of the trainer and the workers, such as cuda"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--late", type=int, default=4, help="the step at which worker 2 joins")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stream", help="a URL to publish to and keep (default: a temporary one)")
    return parser.parse_args()


def load_model(names: list[str]) -> tuple[str, Any]:
    for name in names:
        try:
            return name, transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32
            )
        except (OSError, ValueError) as error:
            print(f"cannot load {name}: {str(error).splitlines()[0]}", file=sys.stderr)
    sys.exit(1)


def start_worker(name: str, url: str, device: str, seed: int) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    threads = max(1, len(os.sched_getaffinity(0)) // WORKERS)
    context = multiprocessing.get_context("spawn")
    arguments = (name, url, device, seed, threads, theirs)
    context.Process(target=work, args=arguments, daemon=True).start()
    theirs.close()
    return ours


def print_step(
    published: weightpulse.Published, stall: float, reports: list[Report], matches: list[bool]
) -> None:
    rewards = [reward for report in reports for group in report.groups for reward in group.rewards]
    fetch = max(report.fetch_seconds for report in reports)
    pause = max(report.pause_seconds for report in reports)
    times = " ".join(f"{1000 * seconds:8.1f}" for seconds in (stall, fetch, pause))
    changed = "anchor" if published.is_anchor else f"{published.changed / published.elements:.3%}"
    print(
        f"{published.step:4} {sum(rewards) / len(rewards):7.3f} {changed:>8} {published.bytes:12,}"
        f" {published.dense_bytes / published.bytes:8.1f}x {times} "
        f" {' '.join('yes' if match else 'NO' for match in matches)}",
        flush=True,
    )
    for number, synced in enumerate((report.synced for report in reports), 1):
        if synced.from_anchor:
            print(
                f"     worker {number} joined from an anchor: "
                f"{synced.bytes:,} bytes, later patches included"
            )


def train(arguments: argparse.Namespace, scratch: str) -> None:
    if arguments.device.startswith("cuda") and not has_gpu():
        sys.exit(f"torch {torch.__version__} finds no GPU; leave out --device to use the CPU")
    torch.manual_seed(arguments.seed)
    rng = random.Random(arguments.seed)
    name, model = load_model([arguments.model] if arguments.model else DEFAULT_MODELS)
    model.to(arguments.device)
    model.eval()  # No dropout, so the trainer scores the policy that the workers sampled.
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, weight_decay=0, fused=True)

    # The config travels with the model. With this, a synced folder has the tokenizer too.
    files = f"{scratch}/files"
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(files)
    url = arguments.stream or f"{scratch}/stream"

    print(f"{name}: {model.num_parameters():,} parameters, AdamW at {arguments.lr}")
    print(
        "step  reward  changed        bytes  vs dense stall ms fetch ms pause ms  SHA-256 matches"
    )
    workers: list[Connection] = []
    sent = dense = 0
    with weightpulse.Publisher(url, dtype="bfloat16", files=files, background=True) as publisher:
        for step in range(arguments.steps + 1):
            if model.device.type != "cpu":
                torch.accelerator.synchronize()  # Or the stall would include the optimizer's step.
            started = time.perf_counter()
            published = publisher.publish(model, step=step)
            stall = time.perf_counter() - started
            publisher.flush()  # Rollouts here are strictly on-policy, so they wait for the upload.
            if not published.is_anchor:
                sent, dense = sent + published.bytes, dense + published.dense_bytes

            while len(workers) < (WORKERS if step >= arguments.late else 1):
                workers.append(
                    start_worker(name, url, arguments.device, arguments.seed + len(workers))
                )
            problems = [make_problem(rng) for _ in range(PROMPTS_PER_STEP)]
            for number, worker in enumerate(workers):
                worker.send(problems[number :: len(workers)])
            expected = sha256(model.state_dict())
            reports: list[Report] = [worker.recv() for worker in workers]

            matches = [report.sha256 == expected for report in reports]
            print_step(published, stall, reports, matches)
            if not all(matches):
                sys.exit("a worker differs from the trainer")
            if step < arguments.steps:
                train_step(
                    model, optimizer, [group for report in reports for group in report.groups]
                )
    for worker in workers:
        worker.send(None)
    print(
        f"Workers matched at every step. Patches took {sent / 1e6:,.1f} MB; "
        f"dense sync takes {dense / 1e6:,.0f} MB."
    )


def main() -> None:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="weightpulse-demo-") as folder:
        train(parse_arguments(), folder)


if __name__ == "__main__":
    main()
