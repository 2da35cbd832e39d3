import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import weightpulse as wp
from support.weights import Trainer, bits, blank, clone

TORCH_DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float4_e2m1fn_x2",
]


def test_import_needs_no_framework():
    code = "import sys, weightpulse; print({'torch', 'numpy', 'fsspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("codec", ["relative", "absolute"])
@pytest.mark.parametrize("name", TORCH_DTYPES)
def test_every_dtype_round_trips_with_one_digest_everywhere(name, codec, tmp_path):
    raw = torch.randint(
        0, 2 if name == "bool" else 256, (6, 80), dtype=torch.uint8, generator=torch.manual_seed(1)
    )
    old = {"w": raw.clone().view(getattr(torch, name))}
    raw[3, 8] ^= 1  # One nibble, or the lowest bit of an element.
    new = {"w": raw.view(getattr(torch, name))}
    patch = wp.Patch.from_bytes(bytes(wp.diff(old, new, codec)))
    address = old["w"].data_ptr()
    wp.apply(patch, old)
    assert (bits(old), old["w"].data_ptr(), patch.changed) == (bits(new), address, 1)

    safetensors.torch.save_file(new, tmp_path / "new.safetensors")
    assert wp.digest(tmp_path / "new.safetensors") == wp.digest(new) == patch.target
    if "float4" not in name:
        assert wp.digest({"w": raw.numpy().view(getattr(ml_dtypes, name, name))}) == patch.target


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casts_equal_torch_for_every_value_but_nan(dtype):
    high = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    low = torch.tensor(
        [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32
    )
    master = (high | low).view(torch.float32).flatten()
    master = master[~master.isnan()]
    wire = {"w": torch.zeros_like(master, dtype=dtype)}
    wp.apply(wp.diff(wire, {"w": master}, dtype=dtype), wire)
    assert bits(wire) == bits({"w": master.to(dtype)})


def test_only_float32_is_cast_and_only_on_request(tmp_path):
    weights = {
        "a": torch.randn(40),
        "router.gate": torch.ones(4),
        "half": torch.ones(3).half(),
        "count": torch.tensor(7),
        "mask": torch.tensor([True, False]),
        "fp8": torch.ones(5).to(torch.float8_e4m3fn),
        "none": torch.ones(0, 3),
    }
    for options, narrowed in [({}, []), ({"dtype": "bfloat16", "keep": "router.*"}, ["a", "none"])]:
        with wp.Publisher(tmp_path / str(len(options)), **options) as publisher:
            publisher.publish(weights, step=0)
            weights["router.gate"].view(torch.int32)[2] ^= 1
            assert publisher.publish(weights, step=1).changed == 1
        expected = {name: t.bfloat16() if name in narrowed else t for name, t in weights.items()}
        held = blank(expected)
        wp.Subscriber(tmp_path / str(len(options)), held).sync()
        assert bits(held) == bits(expected)
    with pytest.raises(wp.InvalidArgument, match="no tensor matches"):
        wp.digest(weights, dtype="bfloat16", keep="ruoter.*")
    with pytest.raises(wp.InvalidArgument, match="cannot cast to I8"):
        wp.digest(weights, dtype="int8")


LAYOUTS = {
    "transposed": lambda a: a.T,
    "stepped": lambda a: a[::2, ::3],
    "reversed": lambda a: a[::-1],
    "fortran": np.asfortranarray,
    "broadcast": lambda a: np.broadcast_to(a[0], (4, 6)),
    "big-endian": lambda a: a.astype(">f4"),
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype),
    "scalar": lambda a: a[0, 0],
    "torch transposed": lambda a: torch.from_numpy(a).T,
    "torch expanded": lambda a: torch.from_numpy(a)[0].expand(4, 6),
    "torch conjugated": lambda a: torch.from_numpy(a.view(np.complex64)).conj(),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_odd_layouts_are_read_as_plain_copies_and_never_patched(layout):
    def plain(view):
        array = view.resolve_conj().numpy() if isinstance(view, torch.Tensor) else view
        return {"w": np.array(array, array.dtype.newbyteorder("="), order="C")}

    old = np.arange(48, dtype=np.float32).reshape(8, 6)
    before, after = layout(old), layout(old + 1)
    patch = wp.diff({"w": before}, {"w": after})
    assert bytes(patch) == bytes(wp.diff(plain(before), plain(after)))
    with pytest.raises(wp.InvalidArgument, match=r'tensor "w" .*(in place|read-only)'):
        wp.apply(patch, {"w": before})
    assert wp.digest({"w": before}) == patch.base


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (torch.nn.ReLU(), "state_dict"),
        ({"w": [1.0]}, '"w" is a list'),
        ({3: torch.ones(1)}, "must be strings"),
        ({"\ud800": torch.ones(1)}, "Unicode"),
        ({"w": torch.ones(2, device="meta")}, "meta"),
        ({"w": torch.ones(2).to_sparse()}, "sparse"),
        ({"w": torch.ones(2, dtype=torch.complex128)}, '"w": unknown dtype "complex128"'),
        ({"w": np.array(["text"])}, "unknown dtype"),
    ],
)
def test_what_is_not_weights_gets_a_named_error(weights, message):
    with pytest.raises(wp.InvalidArgument, match=message):
        wp.digest(weights)


def tied(weights, *, really):
    return {**weights, "head": weights["embed"] if really else weights["embed"].clone()}


@pytest.mark.parametrize("sender_ties", [False, True])
@pytest.mark.parametrize("receiver_ties", [False, True])
def test_each_side_may_tie_as_it_likes(sender_ties, receiver_ties):
    trainer = Trainer()
    old, new = trainer.step(), trainer.step()
    patch = wp.diff(tied(old, really=sender_ties), tied(new, really=sender_ties))
    assert patch.elements == sum(
        t.numel() for t in (old if sender_ties else tied(old, really=False)).values()
    )
    held = tied(clone(old), really=receiver_ties)
    wp.apply(patch, held)
    assert bits(held) == bits(tied(new, really=False))


def test_a_checkpoint_may_omit_a_tied_head(tmp_path):
    trainer = Trainer()
    held = tied(trainer.weights(), really=True)
    with wp.Publisher(tmp_path) as publisher:
        publisher.publish(trainer.weights(), step=0)
        publisher.publish(trainer.step(), step=1)
    assert not wp.Subscriber(tmp_path, held).sync().from_anchor
    assert bits(held) == bits(tied(trainer.weights(), really=False))
    with pytest.raises(wp.SchemaMismatch, match='extra: "head"'):
        wp.Subscriber(tmp_path, tied(trainer.weights(), really=False))


def test_ties_may_end_but_shared_memory_never_gets_two_contents(tmp_path):
    weights = tied(Trainer().weights(), really=True)
    untied, still_tied = clone(weights), tied(Trainer().weights(), really=True)
    with wp.Publisher(tmp_path) as publisher:
        publisher.publish(weights, step=0)
        original = bits(weights)
        weights["head"] = weights["embed"] * 2
        assert not publisher.publish(weights, step=1).is_anchor
    wp.Subscriber(tmp_path, untied).sync()
    assert bits(untied) == bits(weights)
    with pytest.raises(wp.SchemaMismatch, match="share memory"):
        wp.Subscriber(tmp_path, still_tied).sync()
    assert bits(still_tied) == original


def test_overlapping_views_are_sources_but_not_targets():
    flat = torch.arange(10.0)
    views = {"a": flat[:6], "b": flat[4:]}
    assert wp.digest(views) == wp.digest(clone(views))
    with pytest.raises(wp.InvalidArgument, match="overlap"):
        wp.apply(wp.anchor(blank(views)), views)
    assert flat.tolist() == list(range(10))


@pytest.mark.parametrize(
    "move", [lambda p: setattr(p, "data", p.data.clone()), lambda p: p.untyped_storage().resize_(0)]
)
def test_a_tensor_that_moved_is_not_written(move):
    parameter = torch.nn.Parameter(torch.zeros(1000))
    update = wp.prepare(wp.anchor({"w": torch.ones(1000)}), {"w": parameter})
    move(parameter)
    with pytest.raises(wp.InvalidArgument, match="moved"):
        update.commit()


def test_patches_pickle_chain_and_open_from_files(tmp_path):
    trainer = Trainer()
    steps = [trainer.step() for _ in range(3)]
    (tmp_path / "second").write_bytes(bytes(wp.diff(steps[1], steps[2])))
    first = pickle.loads(pickle.dumps(wp.diff(steps[0], steps[1])))
    wp.apply([first, wp.Patch.open(tmp_path / "second")], steps[0])
    assert bits(steps[0]) == bits(steps[2])
    with pytest.raises(wp.BaseMismatch):
        wp.apply(first, steps[0])
    with pytest.raises(wp.CorruptData):
        wp.Patch.from_bytes(bytearray(bytes(first))[:-1])
