"""A synced folder is what `save_pretrained` writes, and a module holds the trainer's bits."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from transformers import core_model_loading as loading

import weightpulse as wp
from support.models import FAMILIES, build, held, load, logits, nudge, rearranged, stored
from support.weights import bits

pytestmark = pytest.mark.slow
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def start(family, tmp_path):
    build(family).save_pretrained(tmp_path / "start", max_shard_size="30KB")
    return tmp_path / "start"


@every_family
def test_from_a_live_trainer_to_folders_and_modules(family, start, tmp_path, caplog):
    load(family, start).save_pretrained(start, max_shard_size="30KB")  # With its declared dtypes.
    stream, folder = tmp_path / "stream", shutil.copytree(start, tmp_path / "folder")
    trainer, workers = load(family, start), [load(family, start) for _ in range(2)]
    copies = {name: tensor.clone() for name, tensor in trainer.state_dict().items()}
    with wp.Publisher(stream) as publisher:
        assert publisher.publish(trainer, 0).digest == wp.digest(start)
        for step in (1, 2):
            published = publisher.publish(nudge(trainer), step)
    for attached in (workers[0], workers[1].state_dict(), copies):
        assert not wp.Subscriber(stream, attached).sync().from_anchor
    assert held(workers[0]) == held(workers[1]) == bits(copies) == held(trainer)
    assert wp.digest(workers[0]) == published.digest

    assert not wp.sync(stream, folder).from_anchor
    trainer.save_pretrained(tmp_path / "saved")
    assert stored(folder) == stored(tmp_path / "saved")
    for name in ("config.json", "generation_config.json"):
        assert (folder / name).read_text() == (tmp_path / "saved" / name).read_text()
    assert bits({"out": logits(load(family, folder))}) == bits({"out": logits(trainer)})
    assert caplog.messages == []


@every_family
def test_from_saved_checkpoints_to_modules_and_on_by_a_patch(family, start, tmp_path):
    stream, worker, trainer = tmp_path / "stream", load(family, start), load(family, start)
    wp.publish(start, stream, 0)
    subscriber = wp.Subscriber(stream, worker)
    with wp.Publisher(stream, dtype="bfloat16") as publisher:
        assert publisher.publish(trainer, 1).changed == 0
    saved = nudge(build(family))
    saved.save_pretrained(tmp_path / "next")
    assert not subscriber.sync().from_anchor
    assert not wp.publish(tmp_path / "next", stream, 2).is_anchor
    subscriber.fetch().commit()
    assert held(worker) == held(load(family, tmp_path / "next"))


@every_family
def test_float32_masters_arrive_as_the_model_would_load(family, start, tmp_path):
    trainer = nudge(load(family, start, dtype=torch.float32))
    trainer.save_pretrained(tmp_path / "masters")
    expected = load(family, tmp_path / "masters", dtype=torch.bfloat16)
    with wp.Publisher(tmp_path / "stream", dtype="bfloat16") as publisher:
        publisher.publish(trainer, 0)
    wp.sync(tmp_path / "stream", tmp_path / "folder")
    wp.Subscriber(tmp_path / "stream", worker := load(family, start)).sync()
    assert held(worker) == held(load(family, tmp_path / "folder")) == held(expected)
    assert json.loads((tmp_path / "folder/config.json").read_text())["dtype"] == "bfloat16"
    assert "float32" in str(trainer.config.dtype)


class Doubling(loading.ConversionOps):
    def convert(self, tensors, target_patterns, **_):
        return {target_patterns[0]: 2 * next(iter(tensors.values()))[0]}

    reverse_op = property(lambda self: self)


class AlsoTransposed(loading.ConversionOps):
    def convert(self, tensors, target_patterns, **_):
        tensor = next(iter(tensors.values()))[0]
        return dict(zip(target_patterns, (tensor, tensor.T.contiguous()), strict=True))

    reverse_op = property(lambda self: self)


CONVERSIONS = {
    "transposed": lambda: rearranged(loading.Transpose()),
    "interleaved": lambda: rearranged(loading.Interleave(1)),
    "permuted": lambda: rearranged(loading.PermuteForRope()),
    "split by columns": lambda: rearranged(
        loading.Concatenate(1), sources=["left.weight", "right.weight"]
    ),
    "permuted and split": lambda: rearranged(
        loading.Concatenate(0), loading.Interleave(0), sources=["top.weight", "bottom.weight"]
    ),
    "fused": lambda: rearranged(
        loading.Chunk(1), sources=["fused.weight"], target=["gate_proj.weight", "up_proj.weight"]
    ),
}


@pytest.mark.parametrize("how", CONVERSIONS)
def test_a_conversion_that_no_plain_view_gives(how, tmp_path):
    trainer, workers = CONVERSIONS[how](), [build("dense") for _ in range(2)]
    with wp.Publisher(tmp_path / "stream") as publisher:
        subscribers = [
            wp.Subscriber(tmp_path / "stream", each)
            for each in (workers[0], workers[1].state_dict())
        ]
        for step in range(3):
            publisher.publish(nudge(trainer), step)
            for subscriber in subscribers:
                update = subscriber.fetch()
                update.commit()
                assert update.changed_tensors
                assert set(update.changed_tensors) <= trainer.state_dict().keys()
            assert held(workers[0]) == held(workers[1]) == held(trainer)
    nudge(workers[0])
    assert subscribers[0].sync().repaired
    assert held(workers[0]) == held(trainer)

    trainer.save_pretrained(tmp_path / "saved")
    wp.sync(tmp_path / "stream", tmp_path / "folder")
    assert stored(tmp_path / "folder") == stored(tmp_path / "saved") != held(trainer)
    wp.publish(tmp_path / "saved", tmp_path / "seeded", 0)
    wp.Subscriber(tmp_path / "seeded", worker := CONVERSIONS[how]()).sync()
    assert held(worker) == held(trainer)


def test_a_tensor_that_is_saved_twice_reaches_a_module(tmp_path):
    trainer = rearranged(AlsoTransposed(), sources=["plain.weight", "turned.weight"])
    subscriber = wp.Subscriber(tmp_path, worker := build("dense"))
    with wp.Publisher(tmp_path) as publisher:
        for step in range(3):
            publisher.publish(nudge(trainer), step)
            # The host keeps a copy of this tensor, and a fetch must not go by that copy.
            if step == 2:
                for name, parameter in worker.named_parameters():
                    parameter.data += "q_proj" in name
            subscriber.fetch().commit()
            assert held(worker) == held(trainer)


def test_one_name_and_shape_with_two_layouts_is_never_guessed(tmp_path):
    model = CONVERSIONS["transposed"]()
    wp.Publisher(tmp_path / "module").publish(model, 0)
    wp.Publisher(tmp_path / "mapping").publish(model.state_dict(), 0)
    for stream, worker in [("module", dict(model.state_dict())), ("mapping", model)]:
        with pytest.raises(wp.SchemaMismatch, match="nothing tells which"):
            wp.Subscriber(tmp_path / stream, worker)


def test_a_conversion_that_computes_is_refused(tmp_path):
    with pytest.raises(wp.InvalidArgument, match=r"q_proj.*save the model"):
        wp.Publisher(tmp_path).publish(rearranged(Doubling()), 0)
    assert not (tmp_path / "head").exists()


@pytest.mark.parametrize("family", ["tied", "moe", "vision"])
def test_a_stream_of_state_dicts_keeps_its_names(family, tmp_path):
    trainer, worker = build(family), build(family)
    wp.Publisher(tmp_path / "old").publish(trainer.state_dict(), 0)
    publisher = wp.Publisher(tmp_path / "old")
    if family != "tied":
        with pytest.raises(wp.SchemaMismatch, match=r"engines may skip.*anchor=True"):
            publisher.publish(trainer, 1)
    published = publisher.publish(
        nudge(trainer) if family == "tied" else nudge(trainer).state_dict(), 1
    )
    assert (published.is_anchor, published.digest) == (False, wp.digest(trainer.state_dict()))
    wp.Subscriber(tmp_path / "old", worker).sync()
    assert held(worker) == held(trainer)
    transforming = wp.Publisher(tmp_path / "new", transform=lambda name, tensor: {name: tensor})
    assert transforming.publish(trainer, 0).digest == published.digest
    if family != "tied":
        assert publisher.publish(trainer, 2, anchor=True).digest == wp.digest(trainer)


def test_keep_takes_the_names_in_memory_too(tmp_path):
    keep = ["*.experts.down_proj", "*.experts.0.up_proj.weight"]
    wp.Publisher(tmp_path, dtype="bfloat16", keep=keep).publish(build("moe", torch.float32), 0)
    wide = [each.name for each in wp.inspect(tmp_path).tensors if each.dtype == "F32"]
    assert (len(wide), sum("down_proj" in name for name in wide)) == (12, 10)


def test_a_mismatch_of_names_suggests_the_remedy(tmp_path):
    model = build("moe")
    model.save_pretrained(tmp_path / "saved")
    wp.publish(tmp_path / "saved", tmp_path / "stream", 0)
    with pytest.raises(wp.SchemaMismatch, match="pass the model itself"):
        wp.Subscriber(tmp_path / "stream", model.state_dict())


def test_a_checkpoint_between_live_steps_keeps_the_views(tmp_path):
    trainer, worker = build("moe"), build("moe")
    wp.Publisher(tmp_path / "stream").publish(trainer, 0)
    nudge(trainer).save_pretrained(tmp_path / "saved")
    wp.publish(tmp_path / "saved", tmp_path / "stream", 1)
    wp.Subscriber(tmp_path / "stream", worker.state_dict()).sync()
    assert held(worker) == held(trainer)
    # A dict of the checkpoint's own tensors needs none.
    saved = safetensors.torch.load_file(tmp_path / "saved/model.safetensors")
    assert wp.Subscriber(tmp_path / "stream", saved).sync().patches == 0


def test_side_files_come_from_the_model_the_options_and_the_stream(tmp_path):
    model, stream, folder = build("dense", torch.float32), tmp_path / "stream", tmp_path / "out"
    (tmp_path / "files").mkdir()
    (tmp_path / "files/tokenizer.json").write_text("{}")
    (tmp_path / "files/config.json").write_text('\ufeff{"mine": 1, "torch_dtype": "float32"}')
    wp.Publisher(stream, dtype="bfloat16", files=tmp_path / "files").publish(model, 0)
    wp.sync(stream, folder)
    config = json.loads((folder / "config.json").read_text())
    assert (config["mine"], config["torch_dtype"], config["hidden_size"]) == (1, "bfloat16", 32)
    with wp.Publisher(stream, dtype="bfloat16") as publisher:
        publisher.publish(model, 1)
        model.generation_config.max_length = 77
        publisher.publish(model, 2)
    wp.sync(stream, folder)
    assert load("dense", folder).generation_config.max_length == 77
    assert sorted(path.name for path in folder.glob("[!.]*")) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


def test_the_profiler_sees_the_checkpoint(tmp_path):
    model, profiler = build("moe"), wp.Profiler()
    for step in range(2):
        nudge(model).save_pretrained(tmp_path / str(step))
        profiler.add(model, step)
    saved = wp.profile([tmp_path / "0", tmp_path / "1"]).to_dict()
    live = profiler.profile().to_dict()
    assert "experts" in json.dumps(live)
    assert {key for key in saved if saved[key] != live[key]} <= {"pairs", "steps"}  # Labels.
