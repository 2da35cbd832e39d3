"""Torch tensors as integers, which compare and copy exactly."""

import torch

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGERS.get(tensor.element_size(), torch.int64))
