"""The private names of RLlib."""

from weightpulse._hooks.check import require

NEEDED = {
    "ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner": ["_weights_seq_no"],
    "ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner": ["_weights_seq_no"],
}

require(NEEDED)
