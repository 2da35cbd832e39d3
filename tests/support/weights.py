import torch


def bits(weights):
    """Everything that identifies torch weights, so that == compares bits and never floats."""
    return {
        name: (
            t.dtype,
            t.shape,
            t.detach()
            .clone(memory_format=torch.contiguous_format)
            .view(-1)
            .view(torch.uint8)
            .cpu()
            .numpy()
            .tobytes(),
        )
        for name, t in weights.items()
    }


def clone(weights):
    return {name: tensor.clone() for name, tensor in weights.items()}


def blank(weights):
    return {name: torch.ones_like(tensor) for name, tensor in weights.items()}


class Trainer:
    """Synthetic training: FP32 master weights that take small normal steps, seen as BF16."""

    def __init__(self, rows=64, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.master = {
            name: 0.02 * torch.randn(shape, generator=self.generator)
            for name, shape in {
                "embed": (rows, 256),
                "layer.weight": (rows, 256),
                "norm": (256,),
            }.items()
        }

    def step(self):
        for tensor in self.master.values():
            tensor += 2.4e-7 * torch.randn(tensor.shape, generator=self.generator)
        return self.weights()

    def weights(self):
        return {name: tensor.bfloat16() for name, tensor in self.master.items()}
