"""Methods that let a test look into vLLM's workers, and harm them."""

import zlib

import safetensors.torch
import torch

from weightpulse._devices.bits import as_integers
from weightpulse._tracing.blueprint import Blueprint
from weightpulse.vllm import WorkerExtension


def sum_of_bits(tensors):
    """The same however they are fused."""
    return sum(int(each.detach().bfloat16().view(torch.int16).sum()) for each in tensors)


class Probe:
    def probe_addresses(self):
        return [[name, each.data_ptr()] for name, each in self.get_model().named_parameters()]

    def probe_sum(self):
        return [sum_of_bits(self.get_model().parameters())]

    def probe_save(self, folder):
        """Save each parameter of this rank, with its address."""
        named = self.get_model().named_parameters()
        held = {name: (each.data_ptr(), each.data) for name, each in named}
        torch.save(held, f"{folder}/{torch.distributed.get_rank()}.pt")

    def probe_stage_sparse(self, path):
        from vllm.model_executor.model_loader.checkpoint_weight_patch import CheckpointWeightPatch

        stored = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
        self.probe_patches = [
            CheckpointWeightPatch(
                name,
                tuple(stored[f"{name} of"].tolist()),
                torch.bfloat16,
                stored[f"{name} to"],
                stored[f"{name} at"],
            )
            for name in sorted({key.split()[0] for key in stored})
        ]

    def probe_load_sparse(self):
        from vllm.model_executor.model_loader import checkpoint_weight_patch

        checkpoint_weight_patch.load_checkpoint_weight_patches(
            self.get_model(), self.probe_patches, validate_unique_indices=False
        )

    def probe_balance_experts(self, is_on):
        """Only the setting: vLLM does not balance them on a CPU."""
        self.vllm_config.parallel_config.enable_eplb = is_on == "True"

    def probe_pretend_graphs(self):
        """Only the setting: a CPU captures none."""
        self.vllm_config.model_config.enforce_eager = False

    def probe_connect(self, name):
        """Only the worker's side of a KV connector, alone or inside a MultiConnector."""
        from vllm.distributed.kv_transfer import kv_transfer_state
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        def bare(name):
            return object.__new__(KVConnectorFactory.get_connector_class_by_name(name))

        connector = kv_transfer_state._KV_CONNECTOR_AGENT = bare(name) if name else None
        if name == "MultiConnector":
            connector._connectors = [bare("OffloadingConnector"), bare("ExampleConnector")]

    def probe_flip(self, name, rank):
        if torch.distributed.get_rank() == int(rank):
            bits = as_integers(self.get_model().get_parameter(name).data)
            bits[(-1,) * bits.dim()] ^= 0x40

    def probe_load_draft(self, method, folder):
        """vLLM loads a draft model as on a GPU. Its runner for CPUs cannot use one."""
        from vllm.config import SpeculativeConfig, set_current_vllm_config
        from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

        config = self.vllm_config
        config.speculative_config = SpeculativeConfig(
            method=method,
            model=folder if method == "eagle" else None,
            num_speculative_tokens=1,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
        with set_current_vllm_config(config):
            draft = load_eagle_model(self.get_model(), config)
        self.model_runner.get_draft_model = lambda: draft

    def probe_draft(self):
        named = self.get_draft_model().named_parameters(remove_duplicate=False)
        return [[name, zlib.crc32(as_integers(t.data).contiguous().numpy())] for name, t in named]

    def probe_fail(self, times, rank):
        """The next complete loads fail inside a fused layer, on one rank."""
        model, left = Blueprint.recorded(self.get_model()).module, [None] * int(times)
        load_weights = vars(model).setdefault("probe_stock", model.load_weights)

        def failing(weights):
            for name, tensor in weights:
                if left and not tensor.is_meta and name.endswith("1.self_attn.q_proj.weight"):
                    left.pop()
                    raise MemoryError("a fault that the test made")
                yield name, tensor

        if torch.distributed.get_rank() == int(rank):
            model.load_weights = lambda weights: load_weights(failing(weights))


class Extension(Probe, WorkerExtension):
    """An extension may inherit the methods that the plug-in adds."""
