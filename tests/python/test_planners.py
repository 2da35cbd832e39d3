"""The functions that turn strides into boxes, against NumPy's indexing of numbered elements."""

import math
import random

import numpy as np
import pytest
import torch

import weightpulse as wp
from weightpulse._modules.dtensors import _slices_within
from weightpulse._tensors.placements import row_major
from weightpulse._tracing.saving import trace
from weightpulse._tracing.solver import boxes_of, shape_for
from weightpulse._tracing.views import Box

SEEDS = range(300)


def random_shape(chance):
    return tuple(chance.choice([1, 2, 3, 4, 6]) for _ in range(chance.randint(1, 4)))


def numbered(shape):
    return torch.arange(math.prod(shape)).view(shape)


def random_view(tensor, chance):
    """Reshape, slice and permute, as a loader or a conversion may."""
    sizes, left = [], tensor.numel()
    while left > 1:
        sizes.append(chance.choice([n for n in range(2, left + 1) if left % n == 0]))
        left //= sizes[-1]
    view = tensor.view(sizes or [1]) if chance.random() < 0.5 else tensor
    starts = [chance.randrange(n) * chance.randrange(2) for n in view.shape]
    view = view[tuple(slice(start, None, chance.choice([1, 1, 2])) for start in starts)]
    return view.permute(chance.sample(range(view.ndim), view.ndim))


@pytest.mark.parametrize("reshapes", [False, True])
def test_the_solvers_boxes_are_what_the_copy_wrote(reshapes):
    for seed in SEEDS:
        chance = random.Random(seed)
        shape = random_shape(chance)
        source = random_view(numbered(shape), chance)
        target = torch.empty(source.shape[::-1], dtype=torch.int64).permute(
            *range(source.ndim)[::-1]
        )
        target.copy_(source)
        shape = shape_for([source], shape) if reshapes else shape
        whole, taken = np.arange(math.prod(shape)).reshape(shape), []
        for offset, view in boxes_of(source, shape, target):
            box = whole[tuple(slice(at, at + n) for at, n in zip(offset, view.shape, strict=True))]
            assert np.array_equal(box, view.numpy()), seed
            taken += np.ravel(box).tolist()
        assert sorted(taken) == sorted(source.flatten().tolist()), seed


def test_a_ranks_slices_of_a_box_are_those_within_its_run():
    for seed in SEEDS:
        chance = random.Random(seed)
        whole = numbered(random_shape(chance))
        view = random_view(whole, chance)
        box = Box(
            "w", tuple(view.shape), view.stride(), view.storage_offset(), row_major(view.shape), 0
        )
        start, end = sorted(chance.randint(0, whole.numel()) for _ in range(2))
        rows = view.numpy().reshape(len(view), -1)
        inside = (rows >= start) & (rows < end)
        found = _slices_within(box, start, end)
        if (inside.any(1) & ~inside.all(1)).any():
            assert found is None, seed
        elif found is not None:
            assert list(found) == np.flatnonzero(inside.all(1)).tolist(), seed


def random_conversion(seed):
    def convert(tensors):
        chance = random.Random(seed)
        a, b = tensors["a"], tensors["b"]
        order = chance.sample(range(a.ndim), a.ndim)
        join = chance.choice([torch.cat, torch.stack])
        joined = join([a.permute(order), b.permute(order)], chance.randrange(a.ndim))
        return {"joined": joined.contiguous()}

    return convert


def test_traced_views_read_and_place_what_the_conversion_makes():
    for seed in SEEDS:
        shape, convert = random_shape(random.Random(seed)), random_conversion(seed)
        tensors = {"a": numbered(shape), "b": -1 - numbered(shape)}
        expected = convert(tensors)["joined"].numpy()
        saved = trace(tensors, convert).saved_tensors["joined"]
        assert np.array_equal(saved.read(tensors.__getitem__).numpy(), expected), seed
        placed = saved.placed([(box, tensors[box.memory]) for box in saved.boxes])
        assert wp.digest({"joined": placed}) == wp.digest({"joined": expected}), seed
