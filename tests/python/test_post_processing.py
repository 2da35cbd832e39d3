"""An engine works on its layers after loading. No proof may pass over what that leaves stale."""

from types import SimpleNamespace

import pytest
import torch

import weightpulse as wp
from support.runs import Run
from support.weights import bits
from weightpulse._engines.model import TracedModel
from weightpulse.torch import PlacedSubscriber

SHAPES = {f"blocks.{n}.proj.{part}": (6, 4) for n in (0, 1) for part in ("weight", "gate")}


def parameter(tensor):
    return torch.nn.Parameter(tensor, requires_grad=False)


class Model(torch.nn.Module):
    """As an engine's loader, its own skips the names that it does not know."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Module() for _ in range(2))
        for block in self.blocks:
            block.proj = torch.nn.Module()
            block.proj.weight = parameter(torch.zeros(6, 4).bfloat16())
            block.proj.gate = parameter(torch.zeros(6, 4).bfloat16())

    def load_weights(self, weights):
        own = dict(self.named_parameters())
        for name, tensor in weights:
            if name in own:
                own[name].copy_(tensor)


class Engine(TracedModel):
    """`steps` has what to do with each block's layer after a load."""

    def __init__(self, weights, *steps):
        super().__init__(Model())
        self.layers, self.steps = [block.proj for block in self.module.blocks], steps
        self.load_all(weights.items())

    def post_processors(self):
        methods = [SimpleNamespace(process_weights_after_loading=step) for step in self.steps]
        return zip(self.layers, methods, strict=False)

    def load_all(self, tensors):
        self.load_some(tensors)
        for layer, method in self.post_processors():
            method.process_weights_after_loading(layer)


def leave_out(run, folder, prefix):
    run.url = folder / "partial"
    run.publisher = wp.Publisher(run.url, background=False)
    run.weights = {name: t for name, t in run.weights.items() if not name.startswith(prefix)}
    run.publisher.publish(run.weights, 0)


def follow(run, engine, **options):
    subscriber = PlacedSubscriber(run.url, engine, started_from=run.first, **options)
    for _ in range(3):
        update = subscriber.fetch(sequence=run.step())
        update.commit()
        yield update


def permute(layer):
    layer.gate.copy_(layer.gate.roll(1, 0))


def derive(layer):
    layer.packed = layer.weight.flip(0)


def derive_unseen(layer):
    """NumPy reads through the pointer, as a Triton kernel does."""
    layer.packed = torch.from_numpy(layer.weight.view(torch.int16).numpy()[::-1].copy())


def is_derived(engine, run):
    packed = engine.layers[0].packed.flip(0).view(torch.bfloat16)
    return bits({"w": packed}) == bits({"w": run.weights["blocks.0.proj.weight"]})


@pytest.mark.parametrize("step", [derive, derive_unseen])
def test_what_a_step_derives_is_renewed(tmp_path, step):
    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights, step)
    assert all(is_derived(engine, run) for _ in follow(run, engine))


def test_a_layer_that_the_stream_leaves_out_is_not_rearranged_again(tmp_path):
    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights, derive, permute)
    before = bits(engine.layers[1].state_dict())
    leave_out(run, tmp_path, "blocks.1")
    with pytest.raises(wp.SchemaMismatch, match=r"lacks tensor.*blocks\.1.*`frozen`"):
        next(follow(run, engine))
    for update in follow(run, engine, frozen="blocks.1.*"):
        assert is_derived(engine, run)
        assert (update.is_complete, bits(engine.layers[1].state_dict())) == (False, before)


def test_a_part_of_a_processed_layer_is_refused(tmp_path):
    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights, permute)
    leave_out(run, tmp_path, "blocks.0.proj.gate")
    with pytest.raises(wp.SchemaMismatch, match=r'lacks tensor "blocks.0.proj.gate"'):
        next(follow(run, engine))


def test_what_a_graph_reads_stays_current_when_a_step_moves_it(tmp_path):
    def rebind(layer):
        layer.weight = parameter(layer.weight.clone())
        layer.gate.data = layer.gate.clone()
        layer.pair = (layer.weight * 2, None)
        derive(layer)

    def read_by_a_graph(layer):
        return dict(enumerate([layer.weight.data, layer.gate.data, layer.pair[0], layer.packed]))

    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights, rebind)
    engine.has_graphs, captured = True, read_by_a_graph(engine.layers[0])
    for _ in follow(run, engine):
        assert bits(captured) == bits(read_by_a_graph(Engine(run.weights, rebind).layers[0]))
    subscriber = PlacedSubscriber(run.url, engine)
    subscriber.fetch(sequence=run.step(), complete=True).commit()
    assert bits(captured) == bits(read_by_a_graph(Engine(run.weights, rebind).layers[0]))


def test_a_new_layout_under_a_graph_fails_the_update(tmp_path):
    def grow(layer):
        layer.cache = torch.cat([getattr(layer, "cache", layer.gate), layer.weight])

    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights, grow)
    engine.has_graphs = True
    with pytest.raises(wp.UnsupportedFormat, match=r'"blocks.0.proj.cache" another layout'):
        next(follow(run, engine))


def test_a_parameter_that_was_renamed_is_not_taken_for_unused(tmp_path):
    def rename(layer):
        layer.gate_for_the_kernel = layer._parameters.pop("gate")

    run = Run(tmp_path, SHAPES)
    with pytest.raises(wp.SchemaMismatch, match=r'ignores tensor "blocks.0.proj.gate"'):
        next(follow(run, Engine(run.weights, rename)))


def test_a_layer_that_derives_in_its_loader_is_loaded(tmp_path):
    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights)
    engine.sealed_layers = lambda: engine.layers[:1]
    assert all(update.is_complete for update in follow(run, engine))


def test_a_parameter_that_a_step_made_needs_no_checkpoint(tmp_path):
    def absorb(layer):
        layer.packed = parameter(layer.weight.flip(0))

    run = Run(tmp_path, SHAPES)
    engine = Engine({}, absorb)
    with pytest.raises(wp.SchemaMismatch, match="no known checkpoint"):
        PlacedSubscriber(run.url, engine).fetch()
    engine.is_derived = lambda layer, name: name == "packed"
    PlacedSubscriber(run.url, engine).fetch().commit()
    assert is_derived(engine, run)


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_tensor_that_cannot_be_traced_hides_no_missing_one(tmp_path, is_whole):
    run = Run(tmp_path, SHAPES)
    engine = Engine({})
    load, engine.is_converted = engine.module.load_weights, True
    engine.module.load_weights = lambda weights: load(
        (name, tensor * bool(tensor.any())) for name, tensor in weights
    )
    if is_whole:
        assert PlacedSubscriber(run.url, engine).fetch().is_complete
        return
    leave_out(run, tmp_path, "blocks.1")
    with pytest.raises(wp.SchemaMismatch, match=r'nothing for 2 parameters, such as "blocks.1'):
        PlacedSubscriber(run.url, engine).fetch()
