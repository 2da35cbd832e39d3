"""Every rank of a gloo group runs these tests in one order. test_distributed.py starts them."""

import datetime
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


@pytest.fixture(autouse=True, scope="session")
def mesh():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    yield init_device_mesh("cpu", (dist.get_world_size(),))
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def _same_seed():
    torch.manual_seed(0)


@pytest.fixture
def folder(request):
    """A path that is the same on all ranks, unlike tmp_path."""
    return Path(os.environ["SHARED_FOLDER"], request.node.name)


@pytest.fixture
def url(folder):
    return folder / "stream"
