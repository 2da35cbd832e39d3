"""The uneven collectives that data-parallel experts need, and vLLM's CPU communicator lacks."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def all_gatherv(self, own, dim=0, sizes=None):
    if isinstance(own, list):
        return [all_gatherv(self, each, dim, sizes) for each in own]
    parts = [None] * self.world_size
    torch.distributed.all_gather_object(parts, own, group=self.cpu_group)
    return torch.cat(parts, dim)


def reduce_scatterv(self, whole, dim=0, sizes=None):
    total = all_gatherv(self, whole[None]).sum(0)
    return total.split(sizes, dim)[self.rank_in_group].contiguous()


def register():
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
