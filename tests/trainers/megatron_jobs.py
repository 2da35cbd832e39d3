"""Real Megatron Core models and their training, beside Megatron Bridge's own conversion."""

import re
from unittest import mock

import safetensors.torch
import torch
import torch.distributed as dist

import trainers.megatron_cpu  # noqa: F401

# isort: split
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection

FUSIONS = ("bias_activation", "bias_dropout", "masked_softmax", "cross_entropy_loss")


def build(folder, tensor, pipeline, expert=1, **settings):
    """Return the bridge, and a model that has no values yet."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tensor, pipeline, expert_model_parallel_size=expert, create_gloo_process_groups=False
    )
    bridge = AutoBridge.from_hf_pretrained(folder)
    provider = bridge.to_megatron_provider(load_weights=False)
    vars(provider).update(
        tensor_model_parallel_size=tensor,
        expert_tensor_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        expert_model_parallel_size=expert,
        sequence_parallel=False,
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
        should_pad_vocab=True,
        gradient_accumulation_fusion=False,
        persist_layer_norm=False,
        apply_rope_fusion=False,
        moe_grouped_gemm=False,
        moe_permute_fusion=False,
        transformer_impl="local",
        **settings,
    )
    provider.transformer_layer_spec = get_gpt_layer_local_spec(
        provider.num_moe_experts, qk_layernorm=provider.qk_layernorm, normalization="RMSNorm"
    )
    provider.finalize()
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    return bridge, provider.provide().bfloat16()


def load(bridge, model, saved):
    """Bridge numbers a rank's plain experts from 0, so those are loaded here."""
    for task in bridge.get_conversion_tasks([model]):
        if task.param_weight is None:
            continue
        names = task.mapping.hf_param
        if found := re.search(
            r"layers\.(\d+)\.mlp\.experts\.local_experts\.(\d+)", task.param_name
        ):
            number = model.decoder.layers[int(found[1])].mlp.local_expert_indices[int(found[2])]
            get = lambda name: saved[name.replace(f"experts.{found[2]}", f"experts.{number}")]  # noqa: B023, E731
        else:
            get = saved.get
        given = get(names) if isinstance(names, str) else {k: get(n) for k, n in names.items()}
        if task.param_name.endswith(("word_embeddings.weight", "output_layer.weight")):
            rows = len(task.param_weight) * model.config.tensor_model_parallel_size
            given = torch.nn.functional.pad(given, (0, 0, 0, rows - len(given)))
        if task.param_weight.ndim == 1 and isinstance(names, str) and "norm" in task.param_name:
            task.param_weight.data.copy_(given)
        else:
            task.param_weight.data.copy_(task.mapping.hf_to_megatron(given, task.megatron_module))


class Job:
    """Trains the checkpoint in `folder`, with a distributed optimizer that gathers late."""

    def __init__(self, folder, *layout, **settings):
        settings |= {f"{name}_fusion": False for name in FUSIONS}
        self.bridge, self.model = build(folder, *layout, **settings)
        load(self.bridge, self.model, safetensors.torch.load_file(folder / "model.safetensors"))
        overlap = {"use_distributed_optimizer": True, "overlap_param_gather": True}
        buckets = DistributedDataParallelConfig(
            overlap_grad_reduce=True, bucket_size=20_000, **overlap
        )
        self.wrapped = DistributedDataParallel(self.model.config, buckets, self.model)
        options = OptimizerConfig(
            lr=1e-4, bf16=True, params_dtype=torch.bfloat16, clip_grad=0, **overlap
        )
        self._optimizer = get_megatron_optimizer(
            options, [self.wrapped], use_gloo_process_groups=False
        )
        self._random = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())

    def step(self):
        self.wrapped.zero_grad_buffer()
        self._optimizer.zero_grad()
        tokens = torch.randint(256, (1, 17), generator=self._random)
        positions, mask = torch.arange(16)[None], torch.ones(1, 1, 16, 16).triu(1).bool()
        self.wrapped(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]).mean().backward()
        finalize_model_grads([self.wrapped])
        assert self._optimizer.step()[0]

    def gather(self):
        """Megatron's own way to make every parameter current, as before it saves."""
        self.wrapped.disable_forward_pre_hook()
        self.wrapped.enable_forward_pre_hook()

    def exported(self):
        """Bridge's export of the parameters as they lie."""
        with mock.patch.object(MegatronParamMapping, "gather_from_ep_ranks", gather_experts):
            pairs = self.bridge.export_hf_weights([self.model], show_progress=False)
            return {name: tensor.clone() for name, tensor in pairs}


def gather_experts(mapping, tensor, module, name):
    """Bridge's own gather understands only the names of Transformer Engine's grouped experts."""
    gathered = [torch.empty_like(tensor) for _ in range(mapping.ep_size)]
    dist.all_gather(gathered, tensor.contiguous(), group=mapping.ep_group)
    local = int(re.search(r"experts\.(\d+)", name)[1])
    stride = module.config.num_moe_experts // mapping.ep_size
    return {
        name.replace(f"experts.{local}", f"experts.{local + rank * stride}"): each
        for rank, each in enumerate(gathered)
    }
