"""One seeded GRPO run on a pretrained language model, with the profiler attached."""

import hashlib
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightpulse
from grpo import Group, roll_out, train_step
from task import make_problem
from weightpulse.torch import OptimizerProfiler

Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Run:
    """`delay` counts the steps between refreshes of the BF16 policy that makes the rollouts."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 12
    rate: float = 3e-6
    optimizer: str = "AdamW"
    master: str = "float32"
    delay: int = 1
    sync: str = "dense"
    other_views: bool = False
    drift: bool = False
    seed: int = 0


def load(name: str, dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def make_optimizer(model: Any, run: Run) -> torch.optim.Optimizer:
    if run.optimizer == "SGD":
        return torch.optim.SGD(model.parameters(), lr=run.rate)
    return torch.optim.AdamW(model.parameters(), lr=run.rate, weight_decay=0, fused=True)


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def sha256(weights: Weights) -> str:
    total = hashlib.sha256()
    for tensor in weights.values():
        total.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def sample(policy: Any, tokenizer: Any, rng: random.Random) -> Group:
    """Draw again while all replies tie, a few times, since such a group has no gradient."""
    for _ in range(4):
        group = roll_out(policy, tokenizer, make_problem(rng))
        if len(set(group.rewards)) > 1:
            break
    return group


@contextmanager
def refresher(kind: str, master: Weights, policy: Weights) -> Iterator[Callable[[int], object]]:
    if kind == "dense":
        yield lambda _: [policy[name].copy_(tensor) for name, tensor in master.items()]
        return
    with (
        tempfile.TemporaryDirectory() as url,
        weightpulse.Publisher(url, dtype="bfloat16") as publisher,
    ):
        subscriber = weightpulse.Subscriber(url, policy)
        yield lambda step: (publisher.publish(master, step), subscriber.sync())


class OtherViews:
    """The master weights as F16, as FP32, and as FP8 under a fixed scale for each tensor."""

    def __init__(self, master: Weights) -> None:
        self.master = master
        self.scales = {
            name: 224 / tensor.abs().max().clamp(min=1e-12) for name, tensor in master.items()
        }
        self.profilers = {
            view: weightpulse.Profiler(dtype=dtype, max_gap=1)
            for view, dtype in {"F16": "float16", "FP32": None, "FP8": None}.items()
        }

    def add(self, step: int) -> None:
        fp8 = {
            name: (t * self.scales[name]).to(torch.float8_e4m3fn) for name, t in self.master.items()
        }
        for view, profiler in self.profilers.items():
            profiler.add(fp8 if view == "FP8" else self.master, step)


class Drift:
    """Two workers that add BF16 deltas, where they should overwrite with new bits."""

    def __init__(self, master: Weights) -> None:
        self.master = master
        self.last = {name: tensor.clone() for name, tensor in master.items()}
        self.held = {
            kind: {name: tensor.bfloat16() for name, tensor in master.items()}
            for kind in ("BF16 weights", "master weights")
        }

    def step(self) -> dict[str, int]:
        """Return how many elements each now gets wrong."""
        wrong = dict.fromkeys(self.held, 0)
        for name, new in self.master.items():
            exact, old = new.bfloat16(), self.last[name]
            self.held["BF16 weights"][name] += exact - old.bfloat16()
            self.held["master weights"][name] += (new - old).bfloat16()
            old.copy_(new)
            for kind, held in self.held.items():
                wrong[kind] += int(
                    (held[name].view(torch.int16) != exact.view(torch.int16)).count_nonzero()
                )
        return wrong


def train(run: Run) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    model, policy = load(run.model, getattr(torch, run.master)), load(run.model, torch.bfloat16)
    master, held = weights_of(model), weights_of(policy)
    for tensor in held.values():
        tensor.zero_()
    optimizer = make_optimizer(model, run)
    profiler = OptimizerProfiler(model, optimizer)
    views = OtherViews(master) if run.other_views else None
    drift = Drift(master) if run.drift else None
    torch.manual_seed(run.seed)
    rng = random.Random(run.seed)
    history: list[dict[str, Any]] = []
    with refresher(run.sync, master, held) as refresh:
        for step in range(run.steps):
            if step % run.delay == 0:
                refresh(step)
            if views:
                views.add(step)
            group = sample(policy, tokenizer, rng)
            train_step(model, optimizer, [group])
            history.append(
                {"rewards": group.rewards, "master": sha256(master), "policy": sha256(held)}
            )
            if drift:
                history[-1]["drift"] = drift.step()
    profilers = {"BF16": profiler, **(views.profilers if views else {})}
    return {
        "history": history,
        "median_weight": float(
            torch.cat([t.flatten()[::97] for t in master.values()]).abs().median()
        ),
        "profiles": {view: each.profile().to_dict() for view, each in profilers.items()},
    }
