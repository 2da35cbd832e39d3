"""PPO on CartPole, with env runners that follow the learner by patches.

python examples/rllib_ppo.py [--dtype bfloat16]
"""

import argparse

import ray
from ray.rllib.algorithms.ppo import PPOConfig

import weightpulse

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dtype", help="round the policy that the runners act with")
parser.add_argument("--iterations", type=int, default=8)
arguments = parser.parse_args()

ray.init(num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False)
config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=1).debugging(seed=0)
algorithm = weightpulse.rllib.use(config, dtype=arguments.dtype).build_algo()

dense = sum(
    array.nbytes for array in algorithm.get_module().get_state(inference_only=True).values()
)
for _ in range(arguments.iterations):
    result = algorithm.train()["env_runners"]
    print(
        f"return {result['episode_return_mean']:.0f}: "
        f"{result['weightpulse_bytes']:.0f} bytes in place of {dense}"
    )
algorithm.stop()
