"""Placements that are given, or traced from loaders like those of engines."""

import ctypes
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

import weightpulse as wp
from support.runs import Run
from support.weights import bits, clone
from weightpulse._engines.model import TracedModel
from weightpulse._tracing.solver import boxes_of
from weightpulse.torch import PlacedSubscriber, Placement


def test_given_placements_follow_and_are_repaired(tmp_path, anywhere):
    run = Run(tmp_path, {"q": (40, 30), "k": (8, 30), "turned": (6, 500), "head": (2,)})
    fused = anywhere.put(torch.zeros(48, 32, dtype=torch.bfloat16))
    turned = anywhere.put(torch.zeros(500, 6, dtype=torch.bfloat16))
    views = {"q": fused[:40, :30], "k": fused[40:, :30], "turned": turned.T}
    placements = [
        Placement("q", views["q"][:, :7]),
        Placement("q", views["q"][:, 7:], offset=(0, 7)),
        Placement("k", views["k"]),
        Placement("turned", views["turned"]),
    ]
    subscriber = PlacedSubscriber(run.url, placements, unused=["head"])
    for is_damaged in (False, False, True):
        run.weights["q"][0, 0] = torch.nan
        run.step()
        if is_damaged:
            turned[3, 3] = 9
            with pytest.raises(wp.BaseMismatch, match='"turned" differs'):
                subscriber.prove()
        update = subscriber.fetch()
        assert update.info.repaired == is_damaged
        update.commit()
        assert bits(views) == bits({n: run.weights[n] for n in views})
    assert subscriber.prove() == wp.Proof(["k", "q", "turned"], [], ["head"])
    assert not fused[:, 30:].any()
    assert subscriber.fetch() is None


@pytest.mark.parametrize(
    ("model", "error", "cause"),
    [
        ([Placement("w", torch.zeros(4, 4))], wp.SchemaMismatch, "float32"),
        ([Placement("w", torch.zeros(2, 4).bfloat16())], wp.SchemaMismatch, "only a part"),
        ([Placement("w", torch.zeros(4).bfloat16().expand(4, 4))], wp.InvalidArgument, "memory"),
        ([Placement("w", torch.zeros(4, 4).bfloat16(), (-1, 0))], wp.InvalidArgument, "negative"),
        ([Placement("w", torch.zeros(4, 4, device="meta"))], wp.InvalidArgument, "meta"),
        ({"w": torch.zeros(4, 4)}, wp.InvalidArgument, "no Placement"),
        (torch.nn.Linear(4, 4), wp.InvalidArgument, "load_weights"),
    ],
)
def test_wrong_placements_are_named(tmp_path, model, error, cause):
    with pytest.raises(error, match=cause):
        PlacedSubscriber(Run(tmp_path, {"w": (4, 4)}).url, model).fetch()


def test_placements_that_overlap_at_any_strides_are_refused(tmp_path, anywhere):
    run = Run(tmp_path, {"a": (6, 4), "b": (4, 3)})
    memory = anywhere.put(torch.zeros(12, 8, dtype=torch.bfloat16))
    a = Placement("a", memory[::2, ::2])
    with pytest.raises(wp.InvalidArgument, match=r"overlap|memory"):
        PlacedSubscriber(run.url, [a, Placement("b", memory[1::3, 1:4])]).fetch()
    assert not memory.any()
    subscriber = PlacedSubscriber(run.url, [a, Placement("b", memory[1::3, 1:7:2])])
    subscriber.fetch().commit()
    assert subscriber.prove().proved == ["a", "b"]


def test_repairs_in_a_row_end_in_an_error(tmp_path):
    run, memory = Run(tmp_path, {"w": (6, 4)}), torch.zeros(6, 4, dtype=torch.bfloat16)
    subscriber = PlacedSubscriber(run.url, [Placement("w", memory)])
    subscriber.fetch().commit()

    def repair():
        memory[0, 0] += 100
        update = subscriber.fetch(sequence=run.step())
        update.commit()
        return update.info.repaired

    for _ in range(2):
        assert all(repair() for _ in range(8))
        subscriber.fetch(sequence=run.step()).commit()
    assert all(repair() for _ in range(8))
    with pytest.raises(wp.BaseMismatch, match="something else must be writing"):
        repair()
    assert subscriber.version is None


@pytest.mark.parametrize("content", [None, b"not a checkpoint"])
def test_a_first_checkpoint_that_cannot_be_read_is_an_error(tmp_path, content):
    run = Run(tmp_path, {"w": (6, 4)})
    run.first.write_bytes(content) if content else run.first.unlink()
    model = Toy({"w": (6, 4)}, {"w": LOADERS["copy"][0]})
    with pytest.raises(wp.Error, match="the checkpoint that the model started from"):
        PlacedSubscriber(run.url, model, started_from=run.first).fetch()


def test_any_view_becomes_boxes_that_copy_the_same():
    generator = torch.Generator().manual_seed(0)

    def pick(count):
        return int(torch.randint(count, (), generator=generator))

    shapes = [(24,), (4, 6), (2, 12), (2, 3, 4), (4, 1, 6), (1, 24), (3, 2, 2, 2)]
    for _ in range(500):
        shape = shapes[pick(len(shapes))]
        tensor = torch.arange(1, 25).view(shape)
        source = tensor.view(shapes[pick(len(shapes))])
        source = source.permute(torch.randperm(source.dim(), generator=generator).tolist())
        source = source[pick(len(source)) :: 1 + pick(2)]
        target = torch.zeros_like(source) if pick(2) else torch.zeros(source.shape, dtype=int)
        for offset, view in boxes_of(source, shape, target):
            view.copy_(
                tensor[tuple(map(slice, offset, map(sum, zip(offset, view.shape, strict=True))))]
            )
        assert torch.equal(target, source)


class Toy(torch.nn.Module):
    """`loaders` has, for each name, what to do with the model and the tensor."""

    def __init__(self, shapes, loaders):
        super().__init__()
        self.loaders, self.loads = loaders, 0
        for name, shape in shapes.items():
            dtype = torch.float32 if name == "wide" else torch.bfloat16
            zeros = torch.zeros(shape, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(zeros, requires_grad=False))

    def load_weights(self, weights):
        for name, tensor in weights:
            self.loaders[name](self, tensor)
        return self


def by_slices(model, tensor):
    model.w.data[:2] = tensor[4:]
    model.w.data[2:] = tensor[:4]


def then_negated(model, tensor):
    model.w.data.copy_(tensor)
    model.w.data.copy_(-model.w.float().exp())


def with_derived(model, tensor):
    model.w.copy_(tensor)
    model.derived = model.w * 2


def padded(model, tensor):
    model.padded[:6].copy_(tensor)
    model.padded[6:].fill_(0)


def kept(model, tensor):
    model.w = torch.nn.Parameter(tensor.clone(), requires_grad=False)


def by_pointer(model, tensor):
    bits = tensor.view(torch.int16).numpy()
    if model.w.is_cpu:
        ctypes.memmove(model.w.data_ptr(), bits.ctypes.data, bits.nbytes)


# What the loader does, the parameter's shape, and how an update then goes.
LOADERS = {
    "copy": (lambda m, t: m.w.copy_(t), (6, 4), "proved"),
    "slices": (by_slices, (6, 4), "proved"),
    "transposed": (lambda m, t: m.w.copy_(t.t().contiguous().to(m.w.device)), (4, 6), "proved"),
    "heads": (
        lambda m, t: m.w.copy_(t.view(3, 2, 4).transpose(0, 1).reshape(6, 4)),
        (6, 4),
        "proved",
    ),
    "padded": (padded, (8, 4), "proved"),
    "wide": (lambda m, t: m.wide.copy_(t), (6, 4), "proved"),
    "computed": (lambda m, t: m.w.copy_(t + 1), (6, 4), "proved"),
    "then negated": (then_negated, (6, 4), "proved"),
    "derived": (with_derived, (6, 4), "proved"),
    "by value": (lambda m, t: m.w.copy_(t * t.max().item()), (6, 4), "proved"),
    "kept": (kept, (6, 4), "proved"),
    "by pointer": (by_pointer, (6, 4), "complete"),
}


@pytest.mark.parametrize("case", LOADERS)
def test_a_traced_model_ends_as_a_fresh_one_does(tmp_path, case, anywhere):
    loader, shape, outcome = LOADERS[case]
    run = Run(tmp_path, {"w": (6, 4), "a": (5,), "b": (3,), "ignored": (2,)})

    def fresh():
        loaders = {
            "w": loader,
            "a": lambda m, t: m.fused[:5].copy_(t),
            "b": lambda m, t: m.fused[5:].copy_(t),
            "ignored": lambda m, t: None,
        }
        shapes = {case if case in {"wide", "padded"} else "w": shape, "fused": (8,)}
        return anywhere.adopt(Toy(shapes, loaders)).load_weights(clone(run.weights).items())

    def state(model):
        extra = {"derived": model.derived} if case == "derived" else {}
        return bits(model.state_dict() | extra)

    model = fresh()
    subscriber = PlacedSubscriber(run.url, model, started_from=run.first)
    for _ in range(3):
        before = state(model)
        run.step()
        update = subscriber.fetch()
        assert state(model) == before
        assert (update.is_complete, update.info.from_anchor) == (outcome == "complete", False)
        update.commit()
        assert state(model) == state(fresh())
    proof = subscriber.prove()
    assert (getattr(proof, "proved" if outcome == "proved" else "reloaded"), proof.unused) == (
        ["a", "b", "w"],
        ["ignored"],
    )


@pytest.mark.parametrize("is_first_known", [False, True])
@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"x.q.w": (4,), "y.o.w": (4,)}, "fills only 8 of the 16 bytes"),
        ({"x.q.w": (4,), "x.k.w": (3,), "y.o.w": (4,)}, "x.k.w|fills only 14"),
        ({"x.q.w": (4,), "x.k.w": (8,), "y.o.w": (4,)}, "x.k.w"),
        ({"x.q.w": (4,), "x.k.w": (4,), "y.o.w": (4,), "stranger": (4,)}, "stranger"),
        ({"x.q.w": (4,), "x.k.w": (4,), "skipped": (4,)}, 'nothing for 1 parameters, such as "o"'),
    ],
)
def test_a_stream_that_does_not_fit_is_refused(tmp_path, shapes, cause, is_first_known):
    loaders = {
        "x.q.w": lambda m, t: m.qk[:4].copy_(t),
        "x.k.w": lambda m, t: m.qk[4 : 4 + len(t)].copy_(t[:4]),
        "y.o.w": lambda m, t: m.o.copy_(t),
        "skipped": lambda m, t: None,
    }
    first = tmp_path / "start.safetensors"
    safetensors.torch.save_file({n: torch.zeros(4).bfloat16() for n in list(loaders)[:3]}, first)
    model = Toy({"qk": (8,), "o": (4,)}, loaders)
    subscriber = PlacedSubscriber(
        Run(tmp_path, shapes).url, model, started_from=first if is_first_known else None
    )
    with pytest.raises(wp.SchemaMismatch, match=cause):
        subscriber.fetch()
    assert not model.qk.any()


def test_a_head_that_only_the_model_ties_is_refused(tmp_path):
    run = Run(tmp_path, {"w": (6, 4), "head": (6, 4)})
    model = Toy({"w": (6, 4)}, {"w": LOADERS["copy"][0], "head": lambda m, t: None})
    model.head = model.w
    with pytest.raises(wp.SchemaMismatch, match="share memory"):
        PlacedSubscriber(run.url, model).fetch()
    run.weights["head"] = run.weights["w"]
    subscriber = PlacedSubscriber(run.url, model)
    subscriber.fetch(sequence=run.step()).commit()
    assert subscriber.prove().proved == ["head", "w"]


BF16, FP8 = {"weight": torch.bfloat16}, {"weight": torch.float8_e4m3fn}
SCALED = FP8 | {"weight_scale": torch.float32}


class Lenient(torch.nn.Module):
    """Like an engine's, its loader casts what it knows and skips the rest."""

    def __init__(self, parts):
        super().__init__()
        self.layer = torch.nn.ParameterDict(
            {part: torch.nn.Parameter(t, requires_grad=False) for part, t in parts.items()}
        )

    def load_weights(self, weights):
        for name, tensor in weights:
            if name in (own := dict(self.named_parameters())):
                own[name].copy_(tensor)


@pytest.mark.parametrize("knows_its_start", [True, False])
@pytest.mark.parametrize(
    ("held", "sent"),
    [
        (SCALED, BF16),
        (SCALED, FP8),
        (BF16, SCALED),
        (SCALED | {"weight_zero_point": torch.int8}, SCALED),
        (SCALED, SCALED | {"weight_zero_point": torch.int8}),
        (SCALED, SCALED | {"weight": torch.int8}),
        (SCALED, SCALED | {"weight_scale": torch.uint8}),
    ],
)
def test_a_stream_that_is_quantised_otherwise_is_refused(tmp_path, held, sent, knows_its_start):
    def tensors(dtypes, prefix="layer."):
        return {prefix + part: torch.ones(4, 4).to(dtype) for part, dtype in dtypes.items()}

    safetensors.torch.save_file(tensors(held), first := tmp_path / "first.safetensors")
    wp.Publisher(tmp_path / "run", background=False).publish(tensors(sent), 0)
    model, start = Lenient(tensors(held, "")), first if knows_its_start else None
    with pytest.raises(wp.SchemaMismatch, match="layer"):
        PlacedSubscriber(tmp_path / "run", model, started_from=start).fetch()


def test_a_quantised_model_whose_loader_cannot_be_traced_needs_scales(tmp_path):
    module = Toy({"w": (4, 4)}, {"layer.weight": lambda model, tensor: tensor.max().item()})
    model = TracedModel(module)
    model.stored_as = "fp8"
    with pytest.raises(wp.SchemaMismatch, match="the stream is not"):
        PlacedSubscriber(Run(tmp_path, {"layer.weight": (4, 4)}).url, model).fetch()


def test_packed_shapes_that_share_a_place_and_numbers_that_are_copied_do_no_harm(tmp_path):
    """As vLLM does for a fused INT4 layer, and for the scales of an FP8 model's attention."""
    run = Run(tmp_path, {"w": (4, 4), "q.weight_shape": (2,), "k.weight_shape": (2,)})
    loaders = dict.fromkeys(run.weights, lambda model, tensor: model.shape.copy_(tensor))
    module = Toy({"w": (4, 4), "shape": (2,)}, loaders | {"w": lambda m, t: m.w.copy_(t)})
    model, scale = TracedModel(module.load_weights(run.weights.items())), torch.zeros(())
    method = SimpleNamespace(process_weights_after_loading=lambda layer: scale.copy_(1.0))
    model.post_processors = lambda built: [(built, method)]
    subscriber = PlacedSubscriber(run.url, model, started_from=run.first)
    run.step()
    update = subscriber.fetch()
    update.commit()
    assert (update.is_complete, subscriber.prove().reloaded) == (False, [])
    assert bits({"w": module.w, "scale": scale}) == bits(
        {"w": run.weights["w"], "scale": torch.ones(())}
    )
