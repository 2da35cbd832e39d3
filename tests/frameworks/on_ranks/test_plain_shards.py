"""Shards of plain tensors, and replicas that differ."""

import math
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import weightpulse as wp
from support.recipes import fp8
from support.weights import bits, blank
from weightpulse.torch import Shard, ShardedPublisher


def cut(whole, axis, edges):
    start, end = edges[dist.get_rank() : dist.get_rank() + 2]
    offset = [start * (each == axis) for each in range(whole.ndim)]
    return Shard(whole.narrow(axis, start, end - start), whole.shape, offset)


def wholes():
    shapes = {
        "rows": (41, 6),
        "columns": (40, 33),
        "experts": (6, 9, 8),
        "inner": (5, 12, 7),
        "striped": (24, 5),
        "tiles": (12, 12),
        "one_row": (1, 9),
        "replicas": (8, 8),
        "scalar": (),
        "empty": (0, 4),
    }
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def shards_of(weights):
    rank, size = dist.get_rank(), dist.get_world_size()

    def even(count):
        return [count * n // size for n in range(size + 1)]

    def tile(name, rows, columns):
        offset = (rows.start, columns.start)
        return Shard(weights[name][rows, columns], weights[name].shape, offset)

    fours = [slice(at, at + 4) for at in range(0, 12, 4)]
    tiles = [(rows, columns) for rows in fours for columns in fours]
    return {
        "rows": cut(weights["rows"], 0, [0, *[40] * (size - 1), 41]),
        "columns": cut(weights["columns"], 1, [0, 1, *[33] * (size - 1)]),
        "experts": [
            Shard(weights["experts"][e], (6, 9, 8), (e, 0, 0)) for e in range(rank, 6, size)
        ],
        "inner": cut(weights["inner"], 1, even(12)),
        "striped": [
            tile("striped", slice(at, at + 2), slice(0, 5)) for at in range(2 * rank, 24, 2 * size)
        ],
        "tiles": [tile("tiles", *each) for each in tiles[rank::size]],
        "one_row": cut(weights["one_row"], 1, even(9)),
        "replicas": [tile("replicas", slice(0, 8), slice(at, at + 4)) for at in (4, 0)],
        "scalar": Shard(weights["scalar"], (), ()),
        "empty": Shard(weights["empty"], (0, 4), (0, 0)),
    }


def reusing(shards):
    """Its memory is spoilt as soon as the next is asked for."""
    for name, value in shards.items():
        listed = value if isinstance(value, list) else [value]
        copies = [Shard(each.tensor.clone(), each.shape, each.offset) for each in listed]
        yield name, copies
        for each in copies:
            each.tensor.zero_()


@pytest.mark.parametrize("form", [dict, reusing])
def test_boxes_of_any_layout_over_ten_steps(url, form):
    """With a resume after five, and a worker that joins then."""
    weights, workers = wholes(), []
    for first in (0, 5):
        held = blank({name: tensor.bfloat16() for name, tensor in weights.items()})
        workers.append((held, wp.Subscriber(url, held)))
        with ShardedPublisher(url, dtype="bfloat16", check_replicas=True) as publisher:
            for step in range(first, first + 5):
                for tensor in weights.values():
                    tensor.view(-1)[step::7] += 1
                assert publisher.publish(form(shards_of(weights)), step).is_anchor == (step == 0)
                publisher.flush()
                for held, subscriber in workers:
                    subscriber.sync()
                    assert bits(held) == bits({n: t.bfloat16() for n, t in weights.items()})


def test_boxes_that_do_not_fit_together_are_refused(url):
    whole, rank, size = torch.zeros(6, 6), dist.get_rank(), dist.get_world_size()
    edges = [6 * n // size for n in range(size + 1)]
    own = cut(whole, 1, edges)
    with ShardedPublisher(url) as publisher:
        for odd, words in [
            (cut(whole, 1, [0, *edges[1:-1], 5]), "leave a gap: none holds 6"),
            (Shard(whole[:2], (6, 6), (0, 0)), "overlap at"),
            ([own, own], "overlap at"),
            (Shard(whole, (6, 6), (0, 1)), "has no box"),
            (Shard(whole, (6, 6), (0,)), "has no box"),
            (Shard(whole, (6, 6), 0), "list integers"),
            (Shard(own.tensor, (7, 6), own.offset), r"is F32\[7, 6\], not F32\[6, 6\]"),
            (Shard(own.tensor.half(), (6, 6), own.offset), "F16"),
            ([own, whole], "Shards of torch tensors"),
        ]:
            with pytest.raises(wp.Error, match=f'"w".*{words}'):
                publisher.publish({"w": odd if rank == size - 1 else own}, 0)
        assert not (url / "head").exists()
        assert publisher.publish({"w": own}, 0).digest == wp.digest({"w": whole})


def test_replicas_that_differ_are_refused(folder):
    rank, same = dist.get_rank(), torch.arange(16.0).view(4, 4)
    halves = [Shard(same[:, at : at + 2] + rank, (4, 4), (0, at)) for at in (0, 2)]
    for number, (odd, form) in enumerate(
        [(same + rank, dict), (same + rank, lambda given: iter(given.items())), (halves, dict)]
    ):
        with ShardedPublisher(folder / f"first-{number}") as publisher:
            # An anchor's finding holds until the ranks agree again.
            for step, anchor in [(0, False), (1, True), (1, False)]:
                with pytest.raises(wp.BaseMismatch, match='"odd" differs between ranks 0 and 1'):
                    publisher.publish(form({"same": same, "odd": odd}), step, anchor=anchor)
                if step == 0:
                    publisher.publish({"same": same, "odd": same}, 0)
            assert publisher.flush().sequence == 1
        with ShardedPublisher(folder / f"refuses-{number}", check_replicas=True) as publisher:
            publisher.publish({"same": same, "odd": same}, 0)
            with pytest.raises(wp.BaseMismatch, match='"odd" differs'):
                publisher.publish(form({"same": same, "odd": odd}), 1)
            assert publisher.flush().step == 0

    model = torch.nn.BatchNorm1d(4)
    model.running_mean += rank
    with ShardedPublisher(folder / "buffers", check_replicas=True) as publisher:
        publisher.publish(model, 0)
        model.weight.data += rank
        with pytest.raises(wp.BaseMismatch, match='"weight" differs'):
            publisher.publish(model, 1)


def test_an_anchor_that_fails_on_one_rank_leaves_the_ranks_in_step(url):
    whole, size = torch.arange(36.0).view(6, 6), dist.get_world_size()
    own, is_odd = (
        {"w": cut(whole, 1, [6 * n // size for n in range(size + 1)])},
        dist.get_rank() == 1,
    )
    with ShardedPublisher(url) as publisher:
        for odd in ({"anchor": True, "metadata": object()}, {"anchor": False}):
            publisher.publish(own, 0)
            with pytest.raises(wp.InvalidArgument):
                publisher.publish(own, 1, **odd if is_odd else {"anchor": True})
            assert publisher.publish(own, 1).digest == wp.digest({"w": whole})


def test_columns_are_quantised_as_by_one_process(folder):
    whole, size = torch.randn(200, 256, generator=torch.manual_seed(0)), dist.get_world_size()
    options = {"dtype": "bfloat16", "quantize": fp8()}
    with wp.Publisher(f"memory://{folder}", **options) as alone:
        expected = alone.publish({"up.weight": whole}, 0).digest
    columns = cut(whole, 1, [256 * n // size for n in range(size + 1)])
    with ShardedPublisher(folder, **options) as publisher:
        assert publisher.publish({"up.weight": columns}, 0).digest == expected


def random_boxes(box, cuts, chance):
    """Cut a tuple of slices again and again."""
    axis = chance.randrange(len(box))
    if not cuts or box[axis].stop - box[axis].start == 1:
        return [box]
    edge = chance.randrange(box[axis].start + 1, box[axis].stop)
    halves = (slice(box[axis].start, edge), slice(edge, box[axis].stop))
    parts = [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
    return [each for part in parts for each in random_boxes(part, cuts - 1, chance)]


def test_random_boxes_add_up_to_what_numpy_cut_them_from(url):
    chance, expected, given = random.Random(0), {}, {}
    for number in range(100):
        shape = [chance.randint(1, 6) for _ in range(chance.randint(1, 4))]
        whole = expected[f"t{number}"] = np.arange(math.prod(shape)).reshape(shape) + number
        for box in random_boxes(tuple(slice(0, n) for n in shape), chance.randrange(4), chance):
            holders = {chance.randrange(dist.get_world_size()) for _ in range(2)}
            if dist.get_rank() in holders:
                shard = Shard(torch.from_numpy(whole[box]), shape, [each.start for each in box])
                given.setdefault(f"t{number}", []).append(shard)
    with ShardedPublisher(url) as publisher:
        assert publisher.publish(given, 0).digest == wp.digest(expected)
