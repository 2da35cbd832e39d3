"""RLlib's algorithms on CartPole, with a runner killed on the way."""

import sys

import ray
import torch
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPO, PPOConfig

import weightpulse as wp
from support.programs import wait_for


def bits(state, dtype=torch.float32):
    return {
        name: torch.tensor(value).to(dtype).float().numpy().tobytes()
        for name, value in state.items()
    }


def learner_bits(algorithm, dtype=torch.float32):
    return bits(algorithm.learner_group.get_weights()["default_policy"], dtype)


def runners_match(algorithm, expected, count):
    states = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: runner.module.get_state(), local_env_runner=False
    )
    return len(states) == count and all(bits(state).items() <= expected.items() for state in states)


def ppo(folder):
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=2)
    config.training(train_batch_size_per_learner=256, num_epochs=1)
    algorithm = wp.rllib.use(config).build_algo()
    seen = []
    for iteration in range(5):
        if iteration == 2:
            ray.kill(algorithm.env_runner_group._worker_manager.actors()[1], no_restart=False)
        downloaded = algorithm.train()["env_runners"]["weightpulse_bytes"]
        seen.append(learner_bits(algorithm))
        if iteration == 1:
            checkpoint = algorithm.save_to_path(folder)
        if iteration != 2:
            wait_for(
                lambda: (
                    algorithm.restore_env_runners(algorithm.env_runner_group),
                    runners_match(algorithm, seen[-1], 2),
                )[1]
            )
    assert seen[-1] != seen[-2]
    assert downloaded > 0
    assert algorithm.env_runner_group.num_remote_worker_restarts() == 1

    # A runner that skips versions, even past those that are kept.
    learner, runner = algorithm.learner_group._learner, algorithm.env_runner
    states = []
    for _ in range(60):
        with torch.no_grad():
            for parameter in learner.module["default_policy"].parameters():
                parameter.normal_()
        learner._weights_seq_no += 1
        states.append(
            learner.get_state(components="rl_module", inference_only=True) | {"weights_seq_no": 0}
        )
    runner.set_state(states[-1])
    assert bits(runner.module.get_state()).items() <= learner_bits(algorithm).items()
    runner.set_state(states[0])
    assert bits(runner.module.get_state()).items() <= learner_bits(algorithm).items()
    algorithm.stop()
    restored = PPO.from_checkpoint(checkpoint)
    restored.env_runner_group.foreach_env_runner(
        lambda runner: runner.sample(num_timesteps=1), local_env_runner=False
    )
    assert runners_match(restored, seen[1], 2)
    restored.stop()


def appo():
    config = APPOConfig().environment("CartPole-v1").env_runners(num_env_runners=1)
    config.learners(num_learners=0).reporting(min_time_s_per_iteration=1)
    algorithm = wp.rllib.use(config, dtype="bfloat16").build_algo()
    learner, published = algorithm.learner_group._learner, []
    get_state = learner.get_state

    def watched(*arguments, **keywords):
        published.append(
            bits(learner.module["default_policy"].get_state(inference_only=True), torch.bfloat16)
        )
        return get_state(*arguments, **keywords)

    learner.get_state = watched
    first = learner_bits(algorithm, torch.bfloat16)

    def has_moved():
        algorithm.train()
        (state,) = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.module.get_state(), local_env_runner=False
        )
        assert any(bits(state).items() <= each.items() for each in published)
        return not bits(state).items() <= first.items()

    wait_for(has_moved, 120)
    algorithm.stop()


if __name__ == "__main__":
    ray.init(
        num_cpus=4,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    ppo(sys.argv[1])
    appo()
    print("passed")
