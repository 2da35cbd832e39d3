"""verl's own actor, replica and manager: PPO steps on two FSDP2 ranks feed a real vLLM."""

import asyncio
import json
import os
import re
import sys
import uuid
from pathlib import Path

import pytest
import ray
import torch
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.replica import get_rollout_replica_class

import weightpulse as wp
from support.engines import Vllm
from trainers import verl_exports
from trainers.verl_job import (
    BATCH,
    configure,
    manager_of,
    save_with_tokenizer,
    start_actor,
    train,
)

PROMPT = [5, 81, 17, 200]
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
EXPERTS = {"w13_weight": "gate_up_proj", "w2_weight": "down_proj"}


def generate(replica, tokens):
    sampling = {"max_tokens": tokens, "logprobs": True, "ignore_eos": True}
    return replica.server_handle.generate.remote(PROMPT, sampling, uuid.uuid4().hex)


def probe(replica, method, *arguments):
    ray.get(replica.server_handle.collective_rpc.remote(method, args=tuple(map(str, arguments))))


def as_in_vllm(masters, name):
    if (last := name.rpartition(".")[2]) in EXPERTS:
        return masters[re.sub(r"experts\..*", f"experts.{EXPERTS[last]}", name)]
    layer = name.split(".")[-2]
    return torch.cat([masters[name.replace(layer, part)] for part in FUSED.get(layer, [layer])])


class Job:
    def __init__(self, actor, replica, folder):
        self.actor, self.replica, self.folder = actor, replica, folder
        self.step, self.addresses = -1, None

    def start(self, config, **kind):
        self.actor.start(config)
        self.manager = manager_of(config, self.actor, [self.replica], **kind)

    def sync(self):
        """The server must then hold the trainer's weights, at the addresses it always had."""
        self.step += 1
        metrics = self.manager.update_weights(self.step)
        probe(self.replica, "probe_save", self.folder)
        held, masters = torch.load(self.folder / "0.pt"), self.actor.masters()[0]
        for name, (_, tensor) in held.items():
            expected = as_in_vllm(masters, name).bfloat16()
            assert torch.equal(tensor.view(torch.int16), expected.view(torch.int16)), name
        addresses = [address for address, _ in held.values()]
        assert addresses == (self.addresses or addresses)
        self.addresses = addresses
        return {name.removeprefix("weightpulse/"): value for name, value in metrics.items()}

    def learn(self):
        """Learn from the server's rollouts, and send it the result."""
        replies = ray.get([generate(self.replica, 8) for _ in range(BATCH)])
        assert {each.extra_fields["global_steps"] for each in replies} == {self.step}
        responses = [each.token_ids for each in replies]
        train(self.actor, PROMPT, responses, [each.log_probs for each in replies])
        metrics = self.sync()
        assert 0 < metrics["changed"] < 0.1
        assert metrics["downloaded_bytes"] < metrics["dense_bytes"] / 5
        assert metrics["retries"] == 0
        return metrics


def through_a_host_copy(job, config):
    """The configuration of the released manual."""
    job.start(config, kind=load_class_from_fqn("weightpulse.verl.Manager", "manager"))
    job.sync()
    job.learn()


def in_place(job, config):
    job.start(config)
    job.sync()
    for _ in range(3):
        metrics = job.learn()
        assert (metrics["complete_loads"], metrics["reloaded_tensors"]) == (0, 0)
    print(f"measured: {metrics['bytes']:,} of {metrics['dense_bytes'] / 1e6:.2f} MB")

    # The server repairs damage, and a request that is under way ends with the step that made it.
    probe(job.replica, "probe_flip", "model.layers.1.self_attn.qkv_proj.weight", 0)
    request = generate(job.replica, 4000)
    ray.get(generate(job.replica, 2))
    job.sync()
    reply = ray.get(request)
    assert (reply.stop_reason, reply.extra_fields["global_steps"]) == ("aborted", job.step - 1)

    job.start(config)  # A job that resumes from the first checkpoint sends a patch.
    assert job.sync()["complete_loads"] == 0
    job.learn()


def start(folder, family):
    settings = json.dumps({"url": str(folder / "stream")})
    os.environ.update(Vllm.VARIABLES, WEIGHTPULSE_WORKER=settings)
    ray.init(num_cpus=4, num_gpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")
    model = save_with_tokenizer(family, folder / "model")
    # verl's servers start from random weights, unless they are told to load the checkpoint.
    load = {"rollout": {"load_format": "auto" if family == "moe" else "dummy"}}
    config = configure(model, folder / "stream", load)
    copied = configure(model, folder / "copied", load, worker={"host_copy": f"{folder}/host"})
    actor = start_actor(config)
    replica = get_rollout_replica_class("vllm")(0, copied.rollout, copied.model, gpus_per_node=1)
    asyncio.run(replica.init_standalone())
    return Job(actor, replica, folder), config, copied


def main(folder, family):
    job, config, copied = start(folder, family)
    if family != "moe":
        through_a_host_copy(job, copied)
    in_place(job, config)
    if family != "moe":
        verl_exports.check_fsdp(job.actor, folder / "model", folder)
        verl_exports.check_a_routers_bias(job.actor, folder)
        verl_exports.check_engines_with_lists_of_modules(folder)
    with pytest.raises(wp.InvalidArgument, match="needs a url"):
        CheckpointEngineRegistry.new("weightpulse", bucket_size=1)
    print("passed")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
