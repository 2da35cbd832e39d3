"""PPO and DDPG from Stable-Baselines3, with its default settings, on small control tasks."""

from typing import Any

import stable_baselines3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy

import weightpulse

# The task, its length in environment steps, and how many of those lie between syncs.
TASKS = {"PPO": ("CartPole-v1", 40_960, 2048), "DDPG": ("Pendulum-v1", 6_000, 1)}


def train(algorithm: str, seed: int = 0) -> dict[str, Any]:
    """Profile the acting network each time that the algorithm starts to collect experience."""
    task, length, period = TASKS[algorithm]
    agent = getattr(stable_baselines3, algorithm)("MlpPolicy", task, seed=seed, device="cpu")
    network = getattr(agent, "actor", agent.policy)
    profilers = {
        view: weightpulse.Profiler(dtype=dtype, max_gap=1, learning_rate=agent.learning_rate)
        for view, dtype in {"FP32": None, "BF16": "bfloat16"}.items()
    }

    class Watch(BaseCallback):  # type: ignore[misc]
        def _on_step(self) -> bool:
            return True

        def _on_rollout_start(self) -> None:
            if self.num_timesteps >= getattr(agent, "learning_starts", 0):
                for profiler in profilers.values():
                    profiler.add(network.state_dict(), self.num_timesteps // period)

    before, _ = evaluate_policy(agent, agent.get_env())
    agent.learn(length, callback=Watch())
    after, _ = evaluate_policy(agent, agent.get_env())
    return {
        "task": task,
        "returns": [float(before), float(after)],
        "profiles": {view: each.profile().to_dict() for view, each in profilers.items()},
    }
