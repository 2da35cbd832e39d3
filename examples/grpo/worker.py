"""An inference worker. All its weights come through the stream."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import weightpulse
from grpo import Group, roll_out
from task import Problem


@dataclass(frozen=True)
class Report:
    groups: list[Group]
    synced: weightpulse.Synced
    fetch_seconds: float
    pause_seconds: float
    sha256: str


def sha256(weights: Mapping[str, torch.Tensor]) -> str:
    """Hash weights as a worker should hold them, without using weightpulse."""
    total = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        wire = tensor.to(torch.bfloat16) if tensor.dtype == torch.float32 else tensor
        total.update(name.encode())
        total.update(wire.reshape(-1).view(torch.uint8).to("cpu", copy=True).numpy().data)
    return total.hexdigest()


def work(
    model_name: str, url: str, device: str, seed: int, threads: int, trainer: Connection
) -> None:
    """Answer each list of problems from `trainer` with rollouts from the newest weights."""
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    # Random weights: only the config is loaded.
    config = AutoConfig.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    subscriber = weightpulse.Subscriber(url, model, threads=threads)

    problems: list[Problem] | None
    while (problems := trainer.recv()) is not None:
        # A server would go on generating during the fetch, and pause only for the commit.
        started = time.perf_counter()
        update = subscriber.fetch(timeout=600)
        if update is None:
            raise TimeoutError("the trainer has published nothing new")
        fetched = time.perf_counter()
        update.commit()
        times = fetched - started, time.perf_counter() - fetched

        groups = [roll_out(model, tokenizer, problem) for problem in problems]
        trainer.send(Report(groups, update.info, *times, sha256(model.state_dict())))
