"""A tied head changes neither what a worker downloads nor what a folder holds."""

import json
import shutil

import pytest
import torch

import weightpulse as wp
from support.models import build, held, load, nudge, stored

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    build("tied").save_pretrained(tmp_path / "start")
    return tmp_path / "start"


@pytest.mark.parametrize("options", [{}, {"diff_on_device": True}])
def test_a_state_dict_carries_on_from_a_saved_checkpoint(options, start, tmp_path):
    trainer = load("tied", start)
    wp.publish(start, tmp_path / "stream", 0)
    with wp.Publisher(tmp_path / "stream", **options) as publisher:
        for step in (1, 2):
            published = publisher.publish(nudge(trainer).state_dict(), step)
            assert (published.is_anchor, published.digest) == (False, wp.digest(trainer))
        trainer.lm_head.weight = torch.nn.Parameter(trainer.lm_head.weight + 1)
        with pytest.raises(wp.SchemaMismatch, match="lm_head"):
            publisher.publish(trainer.state_dict(), 3)


def test_a_folder_of_state_dicts_needs_no_anchor_and_holds_its_head_once(start, tmp_path):
    trainer, stream = load("tied", start), tmp_path / "stream"
    folder = shutil.copytree(start, tmp_path / "folder")
    with wp.Publisher(stream, files=start) as publisher:
        for step in range(3):
            published = publisher.publish((nudge(trainer) if step else trainer).state_dict(), step)
            assert not wp.sync(stream, folder).from_anchor
            assert wp.digest(folder) == published.digest == wp.digest(trainer.state_dict())
    wp.sync(stream, tmp_path / "fresh")
    nudge(trainer).save_pretrained(tmp_path / "saved")
    assert not wp.publish(tmp_path / "saved", stream, 3, base=start).is_anchor
    for each in (folder, tmp_path / "fresh"):
        assert wp.sync(stream, each).patches == 1
        assert stored(each) == stored(tmp_path / "saved")
        assert held(load("tied", each)) == held(trainer)
    # Such a folder, in turn, carries on a stream of checkpoints.
    wp.publish(start, tmp_path / "seeded", 0)
    assert wp.publish(folder, tmp_path / "seeded", 1).digest == wp.digest(tmp_path / "saved")


@pytest.mark.parametrize("setting", [{"tie_word_embeddings": False}, {}])
def test_a_head_stays_unless_the_loader_will_tie_it(setting, start, tmp_path):
    trainer = load("tied", start)
    (start / "config.json").write_text(json.dumps(setting))
    wp.Publisher(tmp_path / "stream", files=start).publish(trainer.state_dict(), 0)
    for folder in [tmp_path / "fresh", *[start] * len(setting)]:
        wp.sync(tmp_path / "stream", folder)
        assert stored(folder) == held(trainer)


def test_a_head_comes_back_when_it_is_untied(start, tmp_path):
    trainer = load("tied", start)
    with wp.Publisher(tmp_path / "stream", files=start) as publisher:
        publisher.publish(trainer.state_dict(), 0)
        wp.sync(tmp_path / "stream", start)
        trainer.lm_head.weight = torch.nn.Parameter(trainer.lm_head.weight + 1)
        publisher.publish(trainer.state_dict(), 1)
    wp.sync(tmp_path / "stream", start)
    assert stored(start) == held(trainer)


def test_a_folder_that_has_its_head_twice_needs_no_anchor(start, tmp_path):
    trainer = load("tied", start)
    wp.Publisher(tmp_path / "old").publish(trainer.state_dict(), 0)
    wp.sync(tmp_path / "old", tmp_path / "folder")
    (tmp_path / "folder/.weightpulse.json").unlink()
    assert "lm_head.weight" in stored(tmp_path / "folder")
    wp.Publisher(tmp_path / "stream").publish(trainer, 0)
    assert not wp.sync(tmp_path / "stream", tmp_path / "folder").from_anchor
    assert stored(tmp_path / "folder") == stored(start)


def test_a_worker_that_lost_its_tie_gets_both_tensors(start, tmp_path):
    worker = build("tied")
    worker.load_state_dict({n: t.clone() for n, t in worker.state_dict().items()}, assign=True)
    wp.publish(start, tmp_path / "stream", 0)
    subscriber = wp.Subscriber(tmp_path / "stream", worker)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        subscriber.sync()
        assert held(worker) == held(load("tied", start))
        worker.get_parameter(name).data[0] += 1
    subscriber.sync()
    assert held(worker) == held(load("tied", start))
