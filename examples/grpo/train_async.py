"""Asynchronous GRPO with bounded staleness.

Workers generate all the time, and tag each rollout with the version that made it. The trainer waits
only when they fall too far behind, and keeps the step with the best reward under a tag.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
from multiprocessing.queues import Queue

import torch
import transformers

import weightpulse
from grpo import Group, roll_out, train_step
from task import make_problem
from train import DEFAULT_MODELS, PROMPTS_PER_STEP, WORKERS, load_model


def generate(model_name: str, url: str, number: int, rollouts: "Queue[tuple[int, Group]]") -> None:
    torch.manual_seed(number)
    torch.set_num_threads(1)
    rng, tokenizer = random.Random(number), transformers.AutoTokenizer.from_pretrained(model_name)
    config = transformers.AutoConfig.from_pretrained(model_name)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    subscriber = weightpulse.Subscriber(url, model, name=f"worker-{number}", threads=1)
    version = subscriber.sync(timeout=600).version
    while True:
        # With a full queue it generates nothing, but still follows the stream.
        if update := subscriber.fetch(timeout=0.1 if rollouts.full() else 0):
            update.commit()
            version = update.version
        if not rollouts.full():
            rollouts.put((version.sequence, roll_out(model, tokenizer, make_problem(rng))))


def train(arguments: argparse.Namespace, url: str) -> None:
    name, model = load_model([arguments.model] if arguments.model else DEFAULT_MODELS)
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=arguments.lr, weight_decay=0)
    processes = multiprocessing.get_context("spawn")
    rollouts: Queue[tuple[int, Group]] = processes.Queue(16)
    for number in range(WORKERS):
        processes.Process(target=generate, args=(name, url, number, rollouts), daemon=True).start()

    best = -1.0
    with weightpulse.Publisher(url, dtype="bfloat16") as publisher:
        for step in range(arguments.steps):
            sequence = publisher.publish(model, step, metadata={"lr": arguments.lr}).sequence
            oldest = max(1, sequence - arguments.staleness)
            batch: list[tuple[int, Group]] = []
            while len(batch) < PROMPTS_PER_STEP:
                if (rollout := rollouts.get(timeout=600))[0] >= oldest:
                    batch.append(rollout)
            # Dropping stale rollouts bounds what is learnt from. This bounds what is wasted.
            if not publisher.wait_for(oldest, workers=WORKERS, timeout=600):
                raise TimeoutError(f"a worker is stuck: {publisher.workers()}")

            versions, groups = zip(*batch, strict=True)
            reward = statistics.fmean(each for group in groups for each in group.rewards)
            print(f"version {sequence}: reward {reward:.3f} from versions {list(versions)}")
            if reward > best:
                best = reward
                weightpulse.tag(url, "best", sequence=max(versions), force=True)
            train_step(model, optimizer, list(groups))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a causal language model: a Hugging Face name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--staleness", type=int, default=1, help="how many versions old, at most")
    parser.add_argument("--lr", type=float, default=1e-6)
    parser.add_argument("--stream", help="a URL to publish to and keep (default: a temporary one)")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="weightpulse-demo-") as folder:
        train(given, given.stream or folder)
