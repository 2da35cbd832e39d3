"""A stream of random tensors whose first version is also a checkpoint."""

import safetensors.torch
import torch

import weightpulse as wp


class Run:
    def __init__(self, folder, shapes, codec="relative"):
        self.url, self.first = folder / "run", folder / "first.safetensors"
        self.weights = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
        safetensors.torch.save_file(self.weights, self.first)
        self.publisher = wp.Publisher(self.url, codec=codec, background=False)
        self.publisher.publish(self.weights, 0)

    def step(self):
        for tensor in self.weights.values():
            flat = tensor.view(-1).view(torch.int16)
            flat[torch.randint(len(flat), (2,))] += 1
        return self.publisher.publish(self.weights, 0).sequence
