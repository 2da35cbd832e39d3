"""The memory of the trainer's side. tests/engines runs it against a real server."""

import sys
from unittest import mock

import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import weightpulse as wp
from engines.run import FAMILIES
from trainers.checks import LARGE, report_memory
from weightpulse.vllm import TrainerInitInfo

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = transformers.Qwen3ForCausalLM(FAMILIES["dense"](**LARGE)).bfloat16()
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    shards = [parameter.detach().to_local() for parameter in model.parameters()]

    def publish():
        info = TrainerInitInfo(sys.argv[1], options={"threads": 1}, rank=dist.get_rank())
        engine = WeightTransferTrainerFactory.trainer_init(
            info, client=mock.Mock(), source=ModuleSource(model)
        )
        for step in range(3):
            for shard in shards:
                shard.view(-1)[step::100] *= 1.01
            engine.send_weights()
        engine.shutdown()

    print(report_memory("vLLM", sum(shard.nbytes for shard in shards), publish))
    gathered = {name: parameter.full_tensor() for name, parameter in model.named_parameters()}
    assert wp.verify(sys.argv[1]).versions[-1].digest == wp.digest(gathered)
    print("passed")
