"""The parts of a verl job on Ray, made from verl's own configuration."""

import contextlib

import hydra
import ray
import tokenizers
import torch
import torch.distributed as dist
import transformers
from omegaconf import OmegaConf
from verl import DataProto
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils import fsdp_utils, tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import left_right_2_no_padding

from engines.run import SIZES, save_model

BATCH = 4
ON_A_CPU = f"""
model:
  override_config: {{attn_implementation: sdpa, experts_implementation: eager}}
  use_remove_padding: false
actor:
  strategy: fsdp2
  ppo_mini_batch_size: {BATCH}
  ppo_micro_batch_size_per_gpu: 2
  optim: {{total_training_steps: 10}}
  fsdp_config: {{use_torch_compile: false}}
rollout:
  name: vllm
  tensor_model_parallel_size: 1
  log_prob_micro_batch_size_per_gpu: 2
  enforce_eager: true
  enable_sleep_mode: false
  max_model_len: 4096
  max_num_seqs: 8
  engine_kwargs:
    vllm:
      block_size: 32
      kv_cache_memory_bytes: 200000000
      distributed_executor_backend: uni
      worker_extension_cls: trainers.verl_probe.Extension
  checkpoint_engine:
    backend: weightpulse
    custom_backend_module: weightpulse.verl
    update_weights_bucket_megabytes: 4
"""


def save_with_tokenizer(family, folder, **sizes):
    words = {str(number): number for number in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="1", pad_token="0"
    ).save_pretrained(folder)
    return save_model(family, folder, **sizes)


def configure(model, url, *changes, **options):
    """`changes` go under `actor_rollout_ref`, and `options` to the checkpoint engine."""
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer")
    OmegaConf.set_struct(config, False)
    engine = {"engine_kwargs": {"weightpulse": {"url": str(url), **options}}}
    own = {"model": {"path": str(model)}, "rollout": {"checkpoint_engine": engine}}
    config.actor_rollout_ref.merge_with(*map(OmegaConf.create, (ON_A_CPU, own, *changes)))
    return config.actor_rollout_ref


class Actor(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def start(self, config):
        """A later call is a new job in the same processes."""
        if not dist.is_initialized():
            dist.init_process_group("gloo")  # verl would name the CPU twice, which torch refuses.
        ActorRolloutRefWorker.__init__(self, config, role="actor")
        self.init_model()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def with_module(self, work):
        work(self.actor.engine.module)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def masters(self):
        """The whole float32 tensors with any adapter merged, by none of verl's exports."""
        module = self.actor.engine.module
        merged = fsdp_utils.merged_lora_context(module, backup_adapters=True)
        with merged if hasattr(module, "peft_config") else contextlib.nullcontext():
            held = fsdp_utils.normalize_peft_param_name(module.state_dict())
            return {n: getattr(t, "full_tensor", t.detach)().clone() for n, t in held.items()}


def start_actor(config):
    kind = RayClassWithInitArgs(ray.remote(Actor), config=config, role="actor")
    return RayWorkerGroup(RayResourcePool([2], max_colocate_count=1), kind, device_name="cpu")


def manager_of(config, actor, replicas, kind=CheckpointEngineManager):
    return kind(omega_conf_to_dataclass(config.rollout.checkpoint_engine), actor, replicas)


def train(actor, prompt, responses, logprobs):
    """One step of verl's PPO loss and optimizer, which rewards high token numbers."""
    responses, prompts = torch.tensor(responses), torch.tensor([prompt] * BATCH)
    tokens, rewards = torch.cat([prompts, responses], 1), responses.float().mean(1, keepdim=True)
    batch = {
        "prompts": prompts,
        "responses": responses,
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "position_ids": torch.arange(tokens.shape[1]).repeat(BATCH, 1),
        "response_mask": torch.ones_like(responses),
        "old_log_probs": torch.tensor(logprobs),
        "advantages": ((rewards - rewards.mean()) / rewards.std()).repeat(1, responses.shape[1]),
    }
    meta = {"temperature": 1.0, "global_token_num": [tokens.shape[1]] * BATCH}
    data = left_right_2_no_padding(DataProto.from_dict(batch, meta_info=meta).to_tensordict())
    tensordict_utils.assign_non_tensor(
        data, global_batch_size=BATCH, mini_batch_size=BATCH, compute_loss=True
    )
    return tensordict_utils.get(actor.update_actor(data), "metrics")
