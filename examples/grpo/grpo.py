"""Plain on-policy GRPO. Nothing in this file knows how weights reach the workers."""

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


@torch.no_grad()
def roll_out(model: Any, tokenizer: Any, problem: Problem) -> Group:
    prompt = encode_prompt(tokenizer, problem.question)
    inputs = torch.tensor([prompt])
    end = tokenizer.eos_token_id
    outputs = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        max_new_tokens=MAX_NEW_TOKENS,
        num_return_sequences=GROUP_SIZE,
        pad_token_id=end,
    )
    rows = outputs[:, len(prompt) :].tolist()
    replies = [row[: row.index(end) + 1] if end in row else row for row in rows]
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    return Group(prompt, replies, [reward(problem, text) for text in texts])


def group_loss(model: Any, group: Group) -> torch.Tensor:
    """Weight each reply's mean log-probability by its advantage within the group."""
    rewards = torch.tensor(group.rewards)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    longest = max(map(len, group.replies))
    replies = torch.tensor([reply + [0] * (longest - len(reply)) for reply in group.replies])
    lengths = torch.tensor([len(reply) for reply in group.replies])
    inputs = torch.cat([torch.tensor(group.prompt).expand(len(replies), -1), replies], dim=1)
    logits = model(inputs[:, :-1], use_cache=False, logits_to_keep=longest).logits[:, -longest:]
    log_probs = logits.log_softmax(-1).gather(-1, replies[..., None]).squeeze(-1)
    in_reply = torch.arange(longest) < lengths[:, None]
    loss: torch.Tensor = -(advantages * (log_probs * in_reply).sum(1) / lengths).mean()
    return loss


def train_step(model: Any, optimizer: torch.optim.Optimizer, groups: list[Group]) -> None:
    optimizer.zero_grad()
    for group in groups:
        torch.autograd.backward(group_loss(model, group) / len(groups))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
