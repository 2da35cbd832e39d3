"""Plain on-policy GRPO. Nothing in this file knows how weights reach the workers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from task import Problem, reward

GROUP_SIZE = 8
MAX_NEW_TOKENS = 16


@dataclass(frozen=True)
class Group:
    """Several sampled replies to one prompt, as token ids, with their rewards."""

    prompt: list[int]
    replies: list[list[int]]
    rewards: list[float]


def encode_prompt(tokenizer: Any, question: str) -> list[int]:
    text = f"Question: {question}\nAnswer:"
    if tokenizer.chat_template:
        messages = [
            {"role": "system", "content": "You are a calculator."},
            {"role": "user", "content": question},
        ]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def in_float32(model: Any) -> Callable[..., Any]:
    """Compute with the model's weights widened, which is exact. Many CPUs are slow at BF16."""
    weights = {name: parameter.float() for name, parameter in model.named_parameters()}
    return lambda *arguments, **keywords: torch.func.functional_call(
        model, weights, arguments, keywords
    )


def read_prompt(forward: Callable[..., Any], prompt: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Return the next logits and the cache for a whole group, from one pass."""
    output = forward(prompt[None], use_cache=True, logits_to_keep=1)
    output.cache.batch_repeat_interleave(GROUP_SIZE)
    return output.logits.expand(GROUP_SIZE, -1, -1), output.cache


@torch.no_grad()
def roll_out(model: Any, tokenizer: Any, problem: Problem) -> Group:
    prompt, end = encode_prompt(tokenizer, problem.question), tokenizer.eos_token_id
    forward = in_float32(model)
    logits, cache = read_prompt(forward, torch.tensor(prompt, device=model.device))
    tokens = torch.multinomial(logits[:, -1].softmax(-1), 1)
    while tokens.shape[1] < MAX_NEW_TOKENS and not (tokens == end).any(1).all():
        logits = forward(tokens[:, -1:], cache=cache).logits
        tokens = torch.cat([tokens, torch.multinomial(logits[:, -1].softmax(-1), 1)], dim=1)
    replies = [row[: row.index(end) + 1] if end in row else row for row in tokens.tolist()]
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    return Group(prompt, replies, [reward(problem, text) for text in texts])


def padded_replies(group: Group, device: torch.device) -> torch.Tensor:
    longest = max(map(len, group.replies))
    rows = [reply + [0] * (longest - len(reply)) for reply in group.replies]
    return torch.tensor(rows, device=device)


def policy_loss(logits: torch.Tensor, group: Group) -> torch.Tensor:
    """Weight each reply's mean log-probability by its advantage within the group.

    `logits` are those from which the tokens of the padded replies are drawn.
    """
    tensor = functools.partial(torch.tensor, device=logits.device)
    rewards = tensor(group.rewards)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    replies = padded_replies(group, logits.device)
    lengths = tensor([len(reply) for reply in group.replies])
    log_probs = logits.log_softmax(-1).gather(-1, replies[..., None]).squeeze(-1)
    in_reply = torch.arange(replies.shape[1], device=logits.device) < lengths[:, None]
    loss: torch.Tensor = -(advantages * (log_probs * in_reply).sum(1) / lengths).mean()
    return loss


def group_loss(model: Any, group: Group) -> torch.Tensor:
    replies = padded_replies(group, model.device)
    forward = in_float32(model)
    logits, cache = read_prompt(forward, torch.tensor(group.prompt, device=model.device))
    if replies.shape[1] > 1:
        logits = torch.cat([logits, forward(replies[:, :-1], cache=cache).logits], dim=1)
    return policy_loss(logits, group)


def train_step(model: Any, optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
    optimizer.zero_grad()
    for group in groups:
        torch.autograd.backward(group_loss(model, group) / len(groups))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
