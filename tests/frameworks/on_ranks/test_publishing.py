"""DTensors, failures on one rank, broadcasts and the Trainer's callback."""

import datetime
import os
import random
import signal
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import weightpulse as wp
from support.weights import Trainer, bits, blank
from weightpulse.torch import Broadcaster, ShardedPublisher
from weightpulse.torch._group import Group
from weightpulse.transformers import PublishCallback


def gathered(weights):
    return {
        name: (t.full_tensor() if isinstance(t, DTensor) else t).bfloat16()
        for name, t in weights.items()
    }


def check_stream(url, expected):
    worker = blank(expected)
    assert wp.Subscriber(url, worker).sync().version.digest == wp.digest(expected)
    assert bits(worker) == bits(expected)


def language_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=1001,
        hidden_size=64,
        intermediate_size=100,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    model.one_row = torch.nn.Parameter(torch.ones(1, 5))  # Its other shards are empty.
    return model


@pytest.mark.parametrize("replicates", [False, True], ids=["fsdp", "hsdp"])
def test_a_sharded_model_gives_the_digest_of_the_whole(url, mesh, replicates):
    if replicates:
        mesh = init_device_mesh("cpu", (mesh.size(), 1), mesh_dim_names=("replicas", "shards"))
    model = language_model()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    with ShardedPublisher(url, dtype="bfloat16", background=True) as publisher:
        for step in range(4):
            tokens = torch.randint(1001, (2, 16))
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            published = publisher.publish(model.state_dict(), step)
            expected = gathered(model.state_dict())
            assert published.digest == wp.digest(expected) == publisher.flush().digest
            assert published.dense_bytes == 2 * sum(p.numel() for p in model.parameters())
            assert published.bytes < published.dense_bytes * (0.05 if step else 0.72)
            check_stream(url, expected)


def test_dtensors_of_any_placement_and_their_faults(url, mesh):
    torch.manual_seed(0)
    whole = torch.randn(7, 11)
    weights = {
        "columns": distribute_tensor(whole, mesh, [Shard(1)]),
        "replicas": distribute_tensor(whole + 1, mesh, [Replicate()]),
        "partial": DTensor.from_local(whole.round(), mesh, [Partial()]),
        "scalar": distribute_tensor(torch.tensor(3.0), mesh, [Replicate()]),
        "plain": whole + 2,
    }
    expected = gathered(weights) | {
        f"stage.{rank}": whole.bfloat16() for rank in range(mesh.size())
    }
    weights[f"stage.{dist.get_rank()}"] = whole.clone()
    is_odd = dist.get_rank() == 1
    with ShardedPublisher(url, dtype="bfloat16") as publisher:
        for fault, pattern in [
            ({"plain": "text"}, "not a torch or NumPy tensor"),
            ({"plain": whole.to(torch.complex128)}, "unknown dtype"),
            ({"plain": whole[:3]}, "plain"),
            ({"partial": whole}, "does not give it alike"),
            ({"columns": whole}, '"columns" leave a gap'),
        ]:
            with pytest.raises(wp.Error, match=pattern):
                publisher.publish(weights | fault if is_odd else weights, 0)
        with pytest.raises(wp.InvalidArgument, match="another step"):
            publisher.publish(weights, dist.get_rank())
        publisher.publish(weights, 0)
    check_stream(url, expected)
    with pytest.raises(wp.InvalidArgument, match="unknown dtype"):
        ShardedPublisher(url, dtype="bf17" if is_odd else None)


def test_ranks_may_yield_different_tensors(url, mesh):
    torch.manual_seed(0)
    whole = torch.randn(64, 48)
    is_odd = dist.get_rank() == 1

    def pairs(fault=None):
        yield "rows", distribute_tensor(whole, mesh, [Shard(0)])
        yield "columns", distribute_tensor(whole + 1, mesh, [Shard(1)])
        yield f"stage.{dist.get_rank()}", fault or whole
        yield "gathered", distribute_tensor(whole + 2, mesh, [Shard(0)]).full_tensor()

    with ShardedPublisher(url, background=True, keep_every_step=False) as publisher:
        for step in range(3):
            whole[step] += 1
            with pytest.raises(wp.InvalidArgument, match="not a torch or NumPy tensor"):
                publisher.publish(pairs("text" if is_odd else None), step)
            assert publisher.publish(pairs(), step).is_anchor == (step == 0)
    stages = {f"stage.{rank}": whole for rank in range(mesh.size())}
    check_stream(url, {"rows": whole, "columns": whole + 1, "gathered": whole + 2, **stages})


def expect_on_rank_1(kind, call):
    """Rank 1 gets its own exception, and the others hear of it."""
    with pytest.raises(
        kind if dist.get_rank() == 1 else wp.Error, match=None if dist.get_rank() == 1 else "rank 1"
    ):
        call()


def test_any_exception_on_one_rank_is_raised_on_all(url, mesh):
    whole, faults = torch.arange(600.0), []

    def transform(name, tensor):
        if faults and dist.get_rank() == 1:
            raise faults[0]
        return {name: tensor}

    def weights():
        return {"w": distribute_tensor(whole.add_(1), mesh, [Shard(0)])}

    with ShardedPublisher(url, transform=transform) as publisher:
        for kind in (MemoryError, KeyboardInterrupt, SystemExit, ZeroDivisionError):
            for form in (dict, lambda given: iter(given.items())):
                faults[:] = [kind()]
                expect_on_rank_1(kind, lambda form=form: publisher.publish(form(weights()), 0))
                faults.clear()
                publisher.publish(form(weights()), 0)
                check_stream(url, {"w": whole})

        # A real Ctrl-C, which comes while rank 1 is inside a collective.
        given, all_gather = weights(), dist.all_gather

        def interrupted(*arguments, **options):
            dist.all_gather = all_gather
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
            return all_gather(*arguments, **options)

        if dist.get_rank() == 1:
            dist.all_gather = interrupted
        expect_on_rank_1(KeyboardInterrupt, lambda: publisher.publish(given, 1))
        publisher.publish(weights(), 2)
    check_stream(url, {"w": whole})

    class Failing(dict):
        def items(self):
            raise MemoryError

    broadcaster, held = Broadcaster(), {"w": whole + dist.get_rank()}
    expect_on_rank_1(
        MemoryError, lambda: broadcaster.broadcast(Failing() if dist.get_rank() == 1 else held)
    )
    broadcaster.broadcast(held)
    assert bits(held) == bits({"w": whole})


def test_an_upload_may_outlast_the_timeout_of_collectives(url, mesh):
    """An upload of 7 s in a group whose collectives end the job after 4 s."""
    store, delays = wp.open_store(url), [7] if dist.get_rank() == 1 else []
    put = store.put
    slow = SimpleNamespace(
        **{name: getattr(store, name) for name in ("get", "create", "remove", "list")},
        put=lambda key, chunks: (time.sleep(delays.pop() if delays else 0), put(key, chunks)),
    )
    whole = torch.arange(600.0)
    group = dist.new_group(timeout=datetime.timedelta(seconds=4))
    dist.barrier()
    with ShardedPublisher(slow, group=group) as publisher:
        for step in range(2):
            publisher.publish({"w": distribute_tensor(whole.add_(1), mesh, [Shard(0)])}, step)
    assert not delays
    check_stream(url, {"w": whole})


def test_messages_may_be_larger_than_the_buffer():
    group, size = Group(None), dist.get_world_size()
    messages = [random.Random(rank).randbytes(rank * 5_000_001) for rank in range(size)]
    assert group.together(lambda: group.native.exchange(messages[group.rank])) == messages
    weights = {"w": torch.arange(3e6).sin() * (dist.get_rank() != size - 1)}
    assert Broadcaster().broadcast(weights).repaired == [size - 1]
    assert bits(weights) == bits({"w": torch.arange(3e6).sin()})


def test_a_broadcast_repairs_only_the_ranks_that_need_it():
    trainer, broadcaster, last = Trainer(), Broadcaster(dtype="bfloat16"), dist.get_world_size() - 1
    held = blank(trainer.weights()) if dist.get_rank() == last else trainer.weights()

    def send(worker):
        return broadcaster.broadcast(worker if dist.get_rank() else trainer.master)

    for step in range(5):
        if step == 3 and dist.get_rank() == 1:
            held["norm"][0] += 1
        expected = trainer.step() if step else trainer.weights()
        sent = send(held)
        assert sent.repaired == {0: [last], 3: [1]}.get(step, [])
        assert sent.bytes < 1000
        assert dist.get_rank() == 0 or bits(held) == bits(expected)
    trainer.step()
    with pytest.raises(wp.SchemaMismatch, match="norm"):
        send({**held, "norm": torch.zeros(3)} if dist.get_rank() == last else held)
    assert dist.get_rank() == 0 or bits(held) == bits(expected)
    assert send(held).digest == wp.digest(trainer.weights())
    assert dist.get_rank() == 0 or bits(held) == bits(trainer.weights())


def test_the_callback_under_ddp(url):
    model = language_model()
    arguments = transformers.TrainingArguments(
        f"{url}.out", max_steps=3, use_cpu=True, save_strategy="no", ddp_backend="gloo"
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1001, (64, 8))]
    transformers.Trainer(
        model, arguments, train_dataset=rows, callbacks=[PublishCallback(url, dtype="bfloat16")]
    ).train()
    assert [version.step for version in wp.inspect(url).versions] == [0, 1, 2, 3]
    worker = language_model().bfloat16()
    assert wp.Subscriber(url, worker.state_dict()).sync().version.digest == wp.digest(worker)
    assert bits(worker.state_dict()) == bits(gathered(model.state_dict()))


def test_unmoved_replicas_are_described_once_and_still_compared(url):
    weights = {"w": torch.arange(600.0)}
    with ShardedPublisher(url, check_replicas=True) as publisher:
        for step in range(4):
            weights["w"] += 1
            if step == 2 and dist.get_rank() == 1:
                weights["w"] = weights["w"].clone()
            assert publisher.publish(weights, step).digest == wp.digest(weights)
        weights["w"][5] += dist.get_rank()
        with pytest.raises(wp.BaseMismatch, match='"w" differs'):
            publisher.publish(weights, 4)
