"""Keeps vLLM servers generating, and hands out rollouts that are fresh enough."""

import collections
import random
import threading
import time
from dataclasses import dataclass
from typing import Any

import requests

from grpo import GROUP_SIZE, MAX_NEW_TOKENS, Group, encode_prompt
from journal import Journal
from task import make_problem, reward


@dataclass(frozen=True)
class Rollout:
    """`versions` are the sequence numbers of all the weights that made the group's tokens."""

    group: Group
    versions: list[int]


def is_ready(server: str) -> bool:
    """A server that follows a stream is healthy once it has proved its weights."""
    try:
        return requests.get(f"{server}/health", timeout=10).ok
    except requests.RequestException:
        return False


class Rollouts:
    """Each server always has one request under way. Nothing here tells it of new weights."""

    def __init__(self, servers: list[str], tokenizer: Any, journal: Journal) -> None:
        self._tokenizer, self._journal = tokenizer, journal
        self._newest: collections.deque[Rollout] = collections.deque(maxlen=64)
        self._arrived = threading.Condition()
        for server in servers:
            threading.Thread(target=self._keep_busy, args=(server,), daemon=True).start()

    def take(self, oldest: int) -> Rollout:
        """Wait for a rollout with no token from a version before `oldest`. Drop staler ones."""
        with self._arrived:
            while True:
                self._arrived.wait_for(lambda: self._newest)
                rollout = self._newest.pop()
                if min(rollout.versions) >= oldest:
                    return rollout

    def _keep_busy(self, server: str) -> None:
        while True:
            while not is_ready(server):
                time.sleep(1)
            try:
                while True:
                    rollout = self._roll_out(server)
                    with self._arrived:
                        self._newest.append(rollout)
                        self._arrived.notify()
            except Exception as error:
                self._journal.write("failure", server=server, error=repr(error))

    def _roll_out(self, server: str) -> Rollout:
        problem, started = make_problem(random.Random()), time.monotonic()
        prompt = encode_prompt(self._tokenizer, problem.question)
        request: dict[str, Any] = {
            "prompt": prompt,
            "n": GROUP_SIZE,
            "max_tokens": MAX_NEW_TOKENS,
            "return_token_ids": True,
            "return_weight_versions": True,
        }
        response = requests.post(f"{server}/v1/completions", json=request, timeout=300)
        response.raise_for_status()
        choices = response.json()["choices"]
        replies = [choice["token_ids"] for choice in choices]
        rewards = [reward(problem, choice["text"]) for choice in choices]
        spans = [span for choice in choices for span in choice["weight_versions"]]
        versions = sorted({int(span["version"]) for span in spans})
        seconds = time.monotonic() - started
        self._journal.write("request", server=server, versions=versions, seconds=seconds)
        return Rollout(Group(prompt, replies, rewards), versions)
