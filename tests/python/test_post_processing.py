"""An engine works on its layers after loading. No proof may pass over what that leaves stale."""

import argparse
from types import SimpleNamespace

import pytest
import torch

import weightpulse as wp
from support.runs import Run
from support.weights import bits, clone
from weightpulse._devices.bits import as_integers
from weightpulse._engines.model import TracedModel
from weightpulse._tracing.blueprint import Blueprint
from weightpulse._tracing.parts import Parts, spelt
from weightpulse.torch import PlacedSubscriber

SHAPE, LARGE = (6, 4), (192, 128)


def shapes(shape):
    return {f"blocks.{n}.proj.{part}": shape for n in (0, 1) for part in ("weight", "gate")}


SHAPES = shapes(SHAPE)
LIBRARY = []


def parameter(tensor):
    return torch.nn.Parameter(tensor, requires_grad=False)


class Model(torch.nn.Module):
    """As an engine's loader, its own skips the names that it does not know."""

    def __init__(self, shape):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Module() for _ in range(2))
        for block in self.blocks:
            block.proj = torch.nn.Module()
            block.proj.weight = parameter(torch.zeros(shape).bfloat16())
            block.proj.gate = parameter(torch.zeros(shape).bfloat16())

    def load_weights(self, weights):
        own = dict(self.named_parameters())
        for name, tensor in weights:
            if name in own:
                own[name].copy_(tensor)


class Engine(TracedModel):
    """`steps` has what to do with each block's layer after a load."""

    def __init__(self, weights, *steps, shape=SHAPE):
        super().__init__(Model(shape))
        self.layers, self.steps = [block.proj for block in self.module.blocks], steps
        self.as_built = Blueprint(self.module)
        self.load_all(weights.items())

    def blueprint(self):
        return self.as_built

    def post_processors(self, module):
        methods = [SimpleNamespace(process_weights_after_loading=step) for step in self.steps]
        return zip((block.proj for block in module.blocks), methods, strict=False)

    def load_all(self, tensors):
        self.load_some(self.module, tensors)
        for layer, method in self.post_processors(self.module):
            method.process_weights_after_loading(layer)

    def state(self):
        """All of its tensors, wherever it keeps them."""
        found = Parts(self.module, [__name__]).tensors(self.module, is_deep=True)
        return {spelt(path): tensor.data for path, tensor in found.items() if tensor.numel()}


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
    def grow():
        layer = engine.layers[0]
        layer.cache = torch.cat([getattr(layer, "cache", layer.gate), layer.weight])

    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights)
    grow()
    engine.has_graphs, engine.finish = True, grow
    with pytest.raises(wp.UnsupportedFormat, match=r'"blocks.0.proj.cache" another layout'):
        next(follow(run, engine))


class Kernel:
    def __init__(self, scales):
        self.scales, self.locks = scales, torch.empty(8, dtype=torch.int32).zero_()


def interleave(layer):
    layer.weight.copy_(layer.weight.view(2, 3, 32, -1).flip(0).transpose(0, 1).flatten(0, 2))


def tile(layer):
    tiles = layer.weight.view(12, 16, 4, 32).permute(2, 0, 3, 1)
    layer.weight = parameter(tiles.contiguous().view(-1, 512))


def pad(layer):
    layer.gate.data = torch.nn.functional.pad(layer.gate.t(), (0, 64))[:, :-32]


def rename(layer):
    layer.gate_for_the_kernel = layer._parameters.pop("gate")


def requantise(layer):
    layer.kernel = Kernel(layer.weight.float().abs().amax(1, keepdim=True))
    layer.weight = parameter((layer.weight / layer.kernel.scales).to(torch.float8_e4m3fn).t())


def in_a_closure(layer):
    doubled = layer.gate * 2
    layer.run = lambda x: x @ doubled


def sum_of_a_corner(layer):
    """No marker lies there."""
    layer.corner = layer.weight[100:, 100:].view(torch.int16).sum()


def shuffle(layer):
    layer.gate.copy_(layer.gate[torch.randperm(192, generator=torch.Generator().manual_seed(0))])


@pytest.mark.parametrize("has_start", [True, False])
@pytest.mark.parametrize(
    ("step", "is_placed"),
    [
        *((each, True) for each in (interleave, tile, pad, rename)),
        *((each, False) for each in (requantise, in_a_closure, sum_of_a_corner, shuffle)),
    ],
)
def test_any_layout_is_patched_proved_and_repaired(tmp_path, step, is_placed, has_start):
    def fresh(weights):
        return Engine(weights, step, shape=LARGE)

    run = Run(tmp_path, shapes(LARGE))
    engine = fresh(run.weights if has_start else {n: t + 1 for n, t in run.weights.items()})
    captured, builds, build = engine.state(), [], engine.build
    engine.build = lambda number, whole: builds.append(number) or build(number, whole)
    subscriber = PlacedSubscriber(run.url, engine, started_from=run.first if has_start else None)
    for number in range(3):
        before = bits(captured)
        update = subscriber.fetch(sequence=run.step())
        assert bits(captured) == before
        assert update.is_complete == update.info.from_anchor == (not has_start and number == 0)
        update.commit()
        assert bits(captured) == bits(fresh(run.weights).state())
    assert set(builds) == (set() if is_placed else {0})
    assert sorted(subscriber.prove().proved) == sorted(run.weights)

    for name, tensor in captured.items():
        as_integers(tensor)[(-1,) * tensor.dim()] ^= 1
        if name.endswith("locks") or (step is pad and name == "blocks.0.proj.gate"):
            subscriber.prove()  # Neither a kernel's workspace nor padding holds weights.
            as_integers(tensor)[(-1,) * tensor.dim()] ^= 1
            continue
        with pytest.raises(wp.BaseMismatch):
            subscriber.prove()
        subscriber.fetch(sequence=run.step()).commit()
        assert bits(captured) == bits(fresh(run.weights).state())


def test_a_layer_that_is_not_repeatable_is_refused_before_any_write(tmp_path):
    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights, lambda layer: layer.gate.add_(torch.rand(SHAPE)))
    before = bits(engine.state())
    with pytest.raises(wp.UnsupportedFormat, match=r"blocks\.0.*cannot be built again"):
        next(follow(run, engine))
    assert bits(engine.state()) == before


def test_a_python_number_that_would_go_stale_is_refused(tmp_path):
    def largest(layer):
        layer.bound = float(layer.gate.max())

    run = Run(tmp_path, SHAPES)
    updates = follow(run, Engine(run.weights, largest))
    run.weights["blocks.0.proj.gate"][0] = 1e30
    with pytest.raises(wp.UnsupportedFormat, match=r'"blocks.0.proj.bound", which is no tensor'):
        next(updates)


def test_a_flag_that_would_go_stale_is_refused(tmp_path):
    def look(layer):
        layer.is_positive = bool(layer.gate[0, 0] > 0)

    run = Run(tmp_path, SHAPES)
    updates = follow(run, Engine(run.weights, look))
    run.weights["blocks.0.proj.gate"].neg_()
    with pytest.raises(wp.UnsupportedFormat, match=r'"blocks.0.proj.is_positive", which is no'):
        next(updates)


def test_a_result_that_is_all_zeros_is_written(tmp_path):
    def double(layer):
        layer.doubled = layer.gate * 2

    run = Run(tmp_path, SHAPES)
    engine = Engine(run.weights, double, double)
    run.weights["blocks.1.proj.gate"].zero_()
    run.publisher.publish(run.weights, 1)
    PlacedSubscriber(run.url, engine).fetch().commit()
    assert bits(engine.state()) == bits(Engine(run.weights, double, double).state())


def test_layers_that_differ_by_a_flag_are_tried_each(tmp_path):
    def maybe(layer):
        if layer.is_packed:
            layer.gate.mul_(2)

    def fresh():
        engine = Engine({}, shape=LARGE)
        for module in (engine.module, engine.as_built.module):
            module.blocks[0].proj.is_packed, module.blocks[1].proj.is_packed = False, True
        engine.steps = maybe, maybe
        engine.load_all(run.weights.items())
        return engine

    run = Run(tmp_path, shapes(LARGE))
    engine = fresh()
    assert not any(update.is_complete for update in follow(run, engine))
    assert bits(engine.state()) == bits(fresh().state())


class Plain(torch.nn.Module):
    """A module with no engine, whose `load_weights` is `load`."""

    def __init__(self, load):
        super().__init__()
        self.load, self.holder = load, argparse.Namespace(doubled=torch.zeros(LARGE).bfloat16())
        self.a, self.b = (parameter(torch.zeros(LARGE).bfloat16()) for _ in range(2))
        self.padded = torch.arange(200 * 128).view(200, 128).bfloat16()

    def load_weights(self, weights):
        self.load(self, weights)

    def state(self):
        tensors = {n: t for n, t in vars(self).items() if isinstance(t, torch.Tensor)}
        return bits(self.state_dict() | tensors | vars(self.holder)), getattr(self, "first", None)


def then(work):
    def load(model, weights):
        for name, tensor in weights:
            getattr(model, name).copy_(tensor)
            if name == "a":
                work(model, tensor)

    return load


PLAIN_LOADERS = {
    "strict": lambda m, weights: m.load_state_dict(dict(weights)),
    "strict and computed": lambda m, weights: m.load_state_dict({n: t * 2 for n, t in weights}),
    "device": then(lambda m, t: m.a.copy_(t.to(m.b.device) * 2)),
    "constant": then(lambda m, t: m.a.copy_(t * m.padded[:192])),
    "padded": then(lambda m, t: m.padded[:192].copy_(t)),
    "padded and computed": then(lambda m, t: m.padded[:192].copy_(t * 2)),
    "number": then(lambda m, t: setattr(m, "first", t.float().sum().item())),
    "new tensor": then(lambda m, t: setattr(m, "turned", t.t().contiguous())),
    "foreign holder": then(lambda m, t: setattr(m.holder, "doubled", t * 2)),
}


@pytest.mark.parametrize("has_start", [True, False])
@pytest.mark.parametrize("case", PLAIN_LOADERS)
def test_a_plain_module_ends_as_its_own_loader_would_leave_it(tmp_path, case, has_start):
    def loaded():
        model = Plain(PLAIN_LOADERS[case])
        model.load_weights(clone(run.weights).items())
        return model

    run = Run(tmp_path, {"a": LARGE, "b": LARGE})
    model = loaded() if has_start else Plain(PLAIN_LOADERS[case])
    subscriber = PlacedSubscriber(run.url, model, started_from=run.first if has_start else None)
    for complete in (False, False, True):
        before = model.state()
        update = subscriber.fetch(sequence=run.step(), complete=complete)
        assert model.state() == before
        update.commit()
        assert model.state() == loaded().state()


@pytest.mark.parametrize("keeps_them_too", [False, True])
def test_weights_that_a_library_hides_cost_that_layer_alone(tmp_path, keeps_them_too):
    def hand_over(layer):
        if layer.weight.is_meta:
            return
        handle = len(LIBRARY)
        LIBRARY.append(torch.cat([layer.weight, layer.gate]))
        layer.handle, layer.run = handle, lambda x: x @ LIBRARY[handle]
        if not keeps_them_too:
            layer.weight, layer.gate = None, parameter(torch.empty(0))

    run = Run(tmp_path, shapes(LARGE))
    engine = Engine(run.weights, hand_over, shape=LARGE)
    subscriber = PlacedSubscriber(run.url, engine, started_from=run.first)
    for _ in range(2):
        update = subscriber.fetch(sequence=run.step())
        update.commit()
        wanted = torch.cat([run.weights[f"blocks.0.proj.{part}"] for part in ("weight", "gate")])
        assert bits({"w": LIBRARY[engine.layers[0].handle]}) == bits({"w": wanted})
    assert not update.is_complete
    assert subscriber.prove().reloaded == ["blocks.0.proj.gate", "blocks.0.proj.weight"]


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
    PlacedSubscriber(run.url, engine).fetch().commit()
    assert is_derived(engine, run)


def test_a_tensor_that_is_read_by_value_hides_no_missing_one(tmp_path):
    class ByValue(Model):
        def load_weights(self, weights):
            super().load_weights((name, tensor * bool(tensor.any())) for name, tensor in weights)

    run = Run(tmp_path, SHAPES)
    PlacedSubscriber(run.url, model := ByValue(SHAPE)).fetch().commit()
    assert bits(model.state_dict()) == bits(run.weights)
    leave_out(run, tmp_path, "blocks.1")
    with pytest.raises(wp.SchemaMismatch, match=r'nothing for 2 parameters, such as "blocks.1'):
        PlacedSubscriber(run.url, ByValue(SHAPE)).fetch()
