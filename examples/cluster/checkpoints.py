"""The trainer's own checkpoints, in which weightpulse has no part. Every rank makes each call."""

import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from transformers import AutoModelForCausalLM

EVERY = 5


def save(folder: Path, model: Any, optimizer: torch.optim.Optimizer, step: int) -> None:
    """A checkpoint gets its name only once it is whole, so a kill leaves the last one usable."""
    weights, moments = get_state_dict(model, optimizer)
    state = {"weights": weights, "moments": moments}
    state_dict_saver.save(state, checkpoint_id=folder / "unfinished")
    if dist.get_rank() == 0:
        older = list(folder.glob("step-*"))
        (folder / "unfinished").rename(folder / f"step-{step}")
        for each in older:
            shutil.rmtree(each)


def resume(folder: Path, model: Any, optimizer: torch.optim.Optimizer) -> int:
    """Load the last checkpoint, and return its step. With none, return 0."""
    step = max((int(each.name.removeprefix("step-")) for each in folder.glob("step-*")), default=0)
    if step:
        weights, moments = get_state_dict(model, optimizer)
        state = {"weights": weights, "moments": moments}
        state_dict_loader.load(state, checkpoint_id=folder / f"step-{step}")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return step


def export(folder: Path, model: Any, tokenizer: Any) -> None:
    """Write a Hugging Face checkpoint in BF16, from which a server can start."""
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        whole = AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=torch.bfloat16)
        whole.load_state_dict(weights)
        whole.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
