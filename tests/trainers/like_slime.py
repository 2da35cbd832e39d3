"""The adapter of slime and miles on two ranks, between real Megatron and a real SGLang.

Their actor is stood in for, by one that makes the same calls. with_checkout.py runs their own.
"""

import contextlib
import os
import sys
import types
from argparse import Namespace
from unittest import mock

import pytest
import safetensors.torch
import torch.distributed as dist
import transformers

import weightpulse as wp
from engines.run import save_model
from support.engines import Sglang
from support.mock_server import mock_server
from support.recipes import fp8
from support.weights import bits, clone
from trainers.checks import Workers
from trainers.megatron_jobs import Job
from weightpulse.slime import use

DEFAULTS = {"colocate": False, "offload_train": False, "use_critic": False, "model_name": None}
REFUSED = [
    ("slime", {"weightpulse": None}, "must name the stream"),
    ("slime", {"weightpulse": {"codec": "absolute"}}, "must name the stream"),
    ("slime", {"colocate": True}, "--colocate"),
    ("slime", {"offload_train": True}, "--offload-train"),
    ("miles", {"offload_train": True, "use_critic": True}, "--offload-train"),
    ("slime", {"update_weight_transport": "disk"}, "--update-weight-transport disk"),
    ("slime", {"update_weight_mode": "delta"}, "--update-weight-mode delta"),
    ("miles", {"update_weight_transfer_mode": "p2p"}, "--update-weight-transfer-mode p2p"),
    ("miles", {"lora_rank": 8}, "LoRA"),
    ("miles", {"lora_adapter_path": "adapter"}, "LoRA"),
    ("miles", {"multi_lora": True}, "LoRA"),
]


class Actor:
    def __init__(self, job, checkpoint, url, **settings):
        given = {"weightpulse": {"url": str(url)}, "sglang_admin_api_key": Sglang.key, **settings}
        self.args = Namespace(**DEFAULTS | given, hf_checkpoint=str(checkpoint))
        use(self.args)
        self.job, self.model, self._active_model_tag = job, [job.wrapped], "actor"
        self.hf_config = transformers.AutoConfig.from_pretrained(checkpoint)
        self.weight_updater = "their own"

    def load_reference(self):
        self._backup, self._active_model_tag = (
            [p.clone() for p in self.job.model.parameters()],
            "ref",
        )
        for parameter in self.job.model.parameters():
            parameter.data.neg_()

    def _switch_model(self, tag):
        self._active_model_tag = tag
        for parameter, saved in zip(self.job.model.parameters(), self._backup, strict=True):
            parameter.data.copy_(saved)

    def update(self, *addresses):
        engines = [mock.Mock(spec=[self.ROUTE]) for _ in addresses]
        for engine, address in zip(engines, addresses, strict=True):
            reply = address if self.ROUTE == "get_url" else {"url": address}
            setattr(engine, self.ROUTE, Namespace(remote=lambda reply=reply: reply))
        self.weight_updater.connect_rollout_engines(engines, None, engine_gpu_counts=[1])
        self.weight_updater.update_weights()
        return self.weight_updater.pop_metrics()


@contextlib.contextmanager
def running(framework, job, convert=lambda name, tensor: tensor):
    """Yield the actor's class. Its export is Bridge's, after `convert`."""
    route = {"slime": "get_url", "miles": "get_topology_info"}[framework]
    kind = type("MegatronTrainRayActor", (Actor,), {"ROUTE": route})
    gather = {"slime": lambda name, tensor: tensor, "miles": lambda args, name, tensor: tensor}
    backend = f"{framework}.backends.megatron_utils"
    contents = {
        **{name: {} for name in (framework, f"{framework}.backends", backend)},
        f"{backend}.actor": {"MegatronTrainRayActor": kind, "UpdateWeightFromDistributed": None},
        f"{backend}.megatron_to_hf": {
            "convert_to_hf": lambda args, family, name, tensor: [(name, convert(name, tensor))]
        },
        f"{backend}.update_weight": {},
        f"{backend}.update_weight.common": {
            "all_gather_param": gather[framework],
            "named_params_and_buffers": lambda args, model: job.exported().items(),
        },
    }
    for name, names in contents.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(names)
    try:
        with mock.patch("ray.get", lambda reply: reply):
            yield kind
    finally:
        for name in contents:
            del sys.modules[name]


def start_server(folder):
    """Only rank 0 has the server, which starts while the ranks do other work."""
    if dist.get_rank():
        return None
    model = save_model("plain_llama", folder / "model", vocab_size=256)
    of_torchrun = [name for name in os.environ if name.startswith(("TORCHELASTIC", "MASTER_"))]
    of_torchrun += ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]
    settings = {"url": folder / "stream"}
    return Sglang(model, "--sleep-on-idle", settings=settings, **dict.fromkeys(of_torchrun))


def check_refusals(folder, job):
    model, url = folder / "model", folder / "refused"
    with pytest.raises(wp.InvalidArgument, match="only the Megatron actor"):
        use(Namespace())
    for framework, settings, message in REFUSED:
        with running(framework, job) as kind, pytest.raises(wp.Error, match=message):
            kind(job, model, url, **settings)
    with running("slime", job) as kind, pytest.raises(wp.InvalidArgument, match="which engines"):
        kind(job, model, url).weight_updater.update_weights()

    def reorder_on_rank_1(name, tensor):
        return tensor.flip(0) if "1.self_attn.k_proj" in name and dist.get_rank() else tensor

    with (
        running("slime", job, reorder_on_rank_1) as kind,
        pytest.raises(wp.UnsupportedFormat, match=r'1\.self_attn\.k_proj\.weight" alike'),
    ):
        kind(job, model, url).update()
    assert not url.exists()


def check_a_quantised_rollout(folder, job):
    weights, rollout = job.exported(), folder / "rollout"
    if dist.get_rank() == 0:
        wp.publish(folder / "model", folder / "first", 0, quantize=fp8())
        wp.sync(folder / "first", rollout)
    dist.barrier()
    with running("slime", job) as kind:
        kind(job, rollout, folder / "quantised").update()
    with wp.Publisher(folder / f"whole{dist.get_rank()}", quantize=rollout) as publisher:
        digest = publisher.publish(weights, 0).digest
    info = wp.inspect(folder / "quantised")
    assert info.versions[-1].digest == digest
    assert "F8_E4M3" in {each.dtype for each in info.tensors}


def check_updates(folder, server):
    """slime trains two replicas. miles then resumes the stream, with tensor parallelism."""
    model, url, workers = folder / "model", folder / "stream", Workers(folder / "stream")
    address = server and server.address
    logprobs = [server and server.logprobs()]

    def update(actor, sequence):
        metrics = actor.update(address)
        assert actor.weight_updater.weight_version == metrics["weightpulse/sequence"] == sequence
        assert actor.weight_updater.pop_metrics() == {}
        actor.job.gather()
        workers.check(sequence - 1, actor.job.exported())
        if server:
            reply = server.generate()
            assert reply.versions == [str(sequence)]
            assert server.status()["version"]["digest"] == wp.inspect(url).versions[-1].digest
            logprobs.append(reply.logprobs)
        return metrics

    job = Job(model, 1, 1)
    with running("slime", job) as kind:
        actor = kind(job, model, url)
        actor.load_reference()
        update(actor, 1)
        assert bits(job.exported()) == bits(
            safetensors.torch.load_file(model / "model.safetensors")
        )
        job.step()
        metrics = update(actor, 2)
        assert 0 < metrics["weightpulse/bytes"] < metrics["weightpulse/dense_bytes"] / 2

        job.step()
        with (
            mock_server(lambda request: request.reply(404)) as without_plugin,
            pytest.raises(wp.Error, match="WEIGHTPULSE_WORKER"),
        ):
            actor.update(address, without_plugin)
        assert actor.weight_updater.weight_version == 2
        job.step()
        update(actor, 4)

    job = Job(model, 2, 1)
    with running("miles", job) as kind:
        first, second = kind(job, model, url), kind(job, model, url)
        assert not first.weight_updater.is_rollout_engines_fresh()
        for sequence, actor in enumerate([first, second, first], 5):
            actor.weight_updater.mark_engine_connection_stale()
            update(actor, sequence)
            assert actor.weight_updater.is_rollout_engines_fresh()
            last = clone(job.exported())
            job.step()
    assert [link.end for link in wp.inspect(url).links if link.start == 0] == [1]
    if server:
        # The checkpoint was the trainer's at versions 1 and 5, and at no other.
        assert [each == logprobs[0] for each in logprobs[1:]] == [1, 0, 0, 1, 0, 0]
        check_against_a_reload(server, last, model, folder / "last")
    dist.barrier()
    job.gather()
    return job


def check_against_a_reload(server, weights, model, folder):
    """SGLang's own loader must leave the same memory, by SGLang's own checksums."""
    transformers.AutoConfig.from_pretrained(model).save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    held = server.checksums()
    for checkpoint in (model, folder):
        assert server.call("update_weights_from_disk", {"model_path": str(checkpoint)})["success"]
        assert (server.checksums() == held) == (checkpoint == folder)


def check_all(folder, server):
    with server or contextlib.nullcontext():
        dist.barrier()
        job = check_updates(folder, server)
    check_refusals(folder, job)
    check_a_quantised_rollout(folder, job)
