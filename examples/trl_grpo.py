"""TRL's GRPO, with a vLLM server that is kept current by patches.

VLLM_PLUGINS=weightpulse WEIGHTPULSE_WORKER='{"url": "/tmp/trl-run"}' \\
    vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --logprobs-mode processed_logprobs
python examples/trl_grpo.py /tmp/trl-run --server http://127.0.0.1:8000

With no server, the trainer generates for itself and a callback publishes for other workers.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import weightpulse


def brevity(completions: list[str], **_: object) -> list[float]:
    return [-len(text) for text in completions]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("url")
parser.add_argument("--server")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
arguments = parser.parse_args()

trainer_class, callbacks = GRPOTrainer, []
if arguments.server:
    trainer_class = weightpulse.trl.use(GRPOTrainer, arguments.url, dtype="bfloat16")
else:
    callbacks = [weightpulse.transformers.PublishCallback(arguments.url, dtype="bfloat16")]

with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        max_steps=arguments.steps,
        max_completion_length=8,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
        use_vllm=bool(arguments.server),
        vllm_mode="server",
        vllm_server_base_url=arguments.server,
    )
    prompts = Dataset.from_dict({"prompt": [f"{n} + {n} =" for n in range(64)]})
    trainer_class(
        arguments.model, brevity, args=config, train_dataset=prompts, callbacks=callbacks
    ).train()

stream = weightpulse.inspect(arguments.url)
sizes = [link.bytes for link in stream.links if link.start]
print(f"{sum(sizes) // len(sizes)} bytes a step in place of {stream.dense_bytes}")
