"""Real Megatron Core models on four gloo ranks, beside Megatron Bridge's own conversion."""

import contextlib
import importlib.abc
import importlib.machinery
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch._dynamo  # It must not find the Triton below.
import torch.distributed as dist
import transformers
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

from engines.run import save_model
from support.weights import bits
from trainers.checks import LARGE, Workers, report_memory
from weightpulse.torch import ShardedPublisher


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets Bridge import the packages that need a GPU. Core has already found them missing."""

    NAMES = ("transformer_engine", "modelopt", "nvidia_resiliency_ext", "triton")

    class Module(types.ModuleType):
        def __call__(self, *arguments, **_):
            return self

        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name[0].isupper() else type(self)(name)

    def find_spec(self, name, *_):
        is_absent = name.split(".")[0] in self.NAMES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return self.Module(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Absent())

from megatron.bridge import AutoBridge  # noqa: E402
from megatron.bridge.models.conversion import AutoMapping, MegatronMappingRegistry  # noqa: E402

import weightpulse as wp  # noqa: E402
import weightpulse.megatron  # noqa: E402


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


def scatter_copies(output, pieces, *arguments, scatter=dist.scatter, **options):
    """Bridge scatters strided views, which gloo misreads."""
    return scatter(output, pieces and [each.contiguous() for each in pieces], *arguments, **options)


def take_step(tensors, step):
    """It goes by each element's own bits, and so does the same however they are arranged."""
    for tensor in tensors:
        lanes = tensor.data.view(torch.int16)
        lanes += lanes % 100 == step


def ten_steps(folder, family, first_layout, second_layout):
    """The job is resumed after five, with another layout."""
    if dist.get_rank() == 0:
        save_model(family, folder / "model", vocab_size=300, num_hidden_layers=4)
    dist.barrier()
    saved = safetensors.torch.load_file(folder / "model/model.safetensors")
    workers = Workers(folder / "stream")
    for steps, layout in [(range(6), first_layout), (range(6, 11), second_layout)]:
        bridge, model = build(folder / "model", *layout)
        load(bridge, model, saved)
        with ShardedPublisher(folder / "stream", check_replicas=True) as publisher:
            for step in steps:
                take_step([*model.parameters(), *saved.values()], 2 * step)
                publisher.publish(weightpulse.megatron.shards(model, bridge), step)
                publisher.flush()
                workers.check(step, saved)
        if family != "moe":
            for name, tensor in bridge.export_hf_weights([model], show_progress=False):
                assert bits({name: tensor[: len(saved[name])]}) == bits({name: saved[name]})
    workers.finish()
    model.decoder.stray = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(wp.InvalidArgument, match=r"no checkpoint name.*stray"):
        weightpulse.megatron.shards(model, bridge)


class OnTheHost(torch.overrides.TorchFunctionMode):
    """Megatron names the device "cuda" for its masks and flags, and asks for types of that name."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.type and len(arguments) == 1 and not keywords:
            return function(*arguments).replace("torch.", "torch.cuda.")
        keywords = dict(keywords or {})
        if "cuda" in str(keywords.get("device")):
            keywords["device"] = "cpu"
        return function(*arguments, **keywords)


def real_steps(folder):
    """Two tensor-parallel ranks, twice over, with a distributed optimizer that gathers late."""
    if dist.get_rank() == 0:
        save_model("plain_llama", folder / "model", vocab_size=256, num_hidden_layers=2)
    dist.barrier()
    fusions = ("bias_activation_fusion", "bias_dropout_fusion", "masked_softmax_fusion")
    bridge, model = build(
        folder / "model", 2, 1, cross_entropy_loss_fusion=False, **dict.fromkeys(fusions, False)
    )
    load(bridge, model, safetensors.torch.load_file(folder / "model/model.safetensors"))
    overlap = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    settings = DistributedDataParallelConfig(
        overlap_grad_reduce=True, bucket_size=20_000, **overlap
    )
    wrapped = DistributedDataParallel(model.config, settings, model)
    options = OptimizerConfig(
        lr=1e-4, bf16=True, params_dtype=torch.bfloat16, clip_grad=0, **overlap
    )
    optimizer = get_megatron_optimizer(options, [wrapped], use_gloo_process_groups=False)
    random = torch.manual_seed(parallel_state.get_data_parallel_rank())
    positions = torch.arange(16)[None]
    mask = torch.ones(1, 1, 16, 16).triu(1).bool()
    workers = Workers(folder / "stream")

    def exported():
        return {
            name: each.clone()
            for name, each in bridge.export_hf_weights([model], show_progress=False)
        }

    with ShardedPublisher(folder / "stream", start_from=folder / "model") as publisher:
        for step in range(1, 5):
            wrapped.zero_grad_buffer()
            optimizer.zero_grad()
            tokens = torch.randint(256, (1, 17), generator=random)
            wrapped(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]).mean().backward()
            wrapped.finish_grad_sync()
            assert optimizer.step()[0]
            mixed = exported()
            with pytest.raises(wp.InvalidArgument, match="a step old"):
                weightpulse.megatron.shards(model, bridge)
            assert publisher.publish(weightpulse.megatron.shards([wrapped], bridge), step).changed
            # Megatron's own way to make every parameter current, as before it saves.
            wrapped.disable_forward_pre_hook()
            wrapped.enable_forward_pre_hook()
            expected = exported()
            assert bits(mixed) != bits(expected), "no gather was pending"
            workers.check(step, expected, start_from=folder / "model")


def a_router_with_a_bias(folder):
    """Training changes this buffer, and Megatron keeps it in float32."""
    name = "model.layers.*.mlp.gate.e_score_correction_bias"
    if dist.get_rank() == 0:
        file = save_model("moe", folder / "model", num_hidden_layers=1) / "model.safetensors"
        bias = {name.replace("*", "0"): torch.zeros(1)}
        safetensors.torch.save_file(safetensors.torch.load_file(file) | bias, file)
    dist.barrier()
    bias = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    bridge, model = build(folder / "model", 1, 1, **bias)
    with pytest.raises(wp.InvalidArgument, match=r"no checkpoint name.*expert_bias"):
        weightpulse.megatron.shards(model, bridge)

    kind = type(bridge._model_bridge)
    mappings = [
        *kind().mapping_registry().mappings,
        AutoMapping("decoder.layers.*.mlp.router.expert_bias", name),
    ]
    for parameter in model.parameters():
        parameter.data.zero_()
    for layer in model.decoder.layers:
        layer.mlp.router._maintain_float32_expert_bias()
        layer.mlp.router.expert_bias.fill_(10.013)
    with (
        mock.patch.object(
            kind, "mapping_registry", return_value=MegatronMappingRegistry(*mappings)
        ),
        ShardedPublisher(folder / "stream", dtype="bfloat16") as publisher,
    ):
        publisher.publish(weightpulse.megatron.shards(model, bridge), 0)
    dtypes = {each.name: each.dtype for each in wp.inspect(folder / "stream").tensors}
    assert dtypes[name.replace("*", "0")] == "F32"


def measure_memory(folder):
    if dist.get_rank() == 0:
        save_model("plain_llama", folder / "model", **LARGE | {"num_hidden_layers": 64})
    dist.barrier()
    bridge, model = build(folder / "model", 2, 2)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.02, generator=torch.manual_seed(0))

    def publish():
        with ShardedPublisher(folder / "stream", threads=1) as publisher:
            for step in range(3):
                take_step(model.parameters(), 2 * step)
                publisher.publish(weightpulse.megatron.shards(model, bridge), step)

    print(report_memory("Megatron", sum(p.nbytes for p in model.parameters()), publish))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    with (
        mock.patch("torch.Tensor.cuda", lambda tensor: tensor),
        mock.patch("torch.cuda.Stream"),
        mock.patch("torch.cuda.current_device", return_value="cpu"),
        mock.patch("torch.distributed.scatter", scatter_copies),
    ):
        with (
            OnTheHost(),
            mock.patch.object(CudaRNGStatesTracker, "fork", return_value=contextlib.nullcontext()),
        ):
            real_steps(folder / "trained")
        a_router_with_a_bias(folder / "biased")
        ten_steps(folder / "dense", "plain_llama", (2, 2), (4, 1))
        ten_steps(folder / "moe", "moe", (2, 1, 2), (1, 2, 2))
        measure_memory(folder / "large")
    print("passed")
