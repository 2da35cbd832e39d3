"""The task: add two numbers and say no more than needed. A program computes the reward."""

import random
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    question: str
    answer: int


def make_problem(rng: random.Random) -> Problem:
    a, b = rng.randint(2, 30), rng.randint(2, 30)
    return Problem(f"What is {a} + {b}? Reply with the number only.", a + b)


def reward(problem: Problem, reply: str) -> float:
    """Give half for ending on the right number, and up to half for being short."""
    numbers = re.findall(r"\d+", reply)
    correct = bool(numbers) and int(numbers[-1]) == problem.answer
    brevity = 1 / (1 + max(0, len(reply.strip()) - 2) / 8) if numbers else 0.0
    return 0.5 * correct + 0.5 * brevity
