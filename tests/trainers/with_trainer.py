"""The callback under the Trainer of transformers, with ZeRO-3 or FSDP, on every rank."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import accelerate.state
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from engines.run import FAMILIES
from trainers.checks import LARGE, Workers, report_memory
from weightpulse.torch import ShardedPublisher
from weightpulse.transformers import PublishCallback

ZERO3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 200},
    "train_micro_batch_size_per_gpu": "auto",
    "zero_allow_untested_optimizer": True,
}
EAGER = {"experts_implementation": "eager"}


def config_of(kind):
    """The sizes divide unevenly, so that runs end within rows."""
    return FAMILIES["moe" if "moe" in kind else "tied"](vocab_size=301, hidden_size=45, **EAGER)


def gathered(model):
    def whole(parameter):
        if not hasattr(parameter, "ds_id"):
            return parameter.full_tensor()
        import deepspeed

        with deepspeed.zero.GatheredParameters([parameter]):
            return parameter.detach().clone()

    return {name: whole(each).detach().bfloat16() for name, each in model.named_parameters()}


class Check(transformers.TrainerCallback):
    """It compares the workers with what `save_pretrained` makes of the gathered model."""

    def __init__(self, folder, plain):
        self.workers, self.folder, self.plain = Workers(folder / "stream"), folder, plain

    def on_step_end(self, args, state, control, model, **_):
        self.plain.load_state_dict(gathered(model), strict=False)
        self.publishing._publisher.flush()
        if dist.get_rank() == 0:
            self.plain.save_pretrained(self.folder / "saved")
            saved = safetensors.torch.load_file(self.folder / "saved/model.safetensors")
            self.workers.check(state.global_step, saved)
        if state.global_step == 5:
            control.should_training_stop = control.should_save = True

    def on_train_begin(self, args, state, control, **parts):
        self.on_step_end(args, state, SimpleNamespace(), **parts)


def allow_fsdp_on_a_cpu():
    """accelerate turns FSDP on only for a list of accelerators, though torch needs none."""
    kinds, start = accelerate.state.DistributedType, accelerate.state.AcceleratorState.__init__
    widened = SimpleNamespace(**{**kinds.__members__, "MULTI_NEURON": kinds.MULTI_CPU})

    def start_widened(*arguments, **options):
        with mock.patch.object(accelerate.state, "DistributedType", widened):
            start(*arguments, **options)

    accelerate.state.AcceleratorState.__init__ = start_widened


def train(folder, kind, check, resume):
    sharding = {"deepspeed": ZERO3} if "zero3" in kind else {"fsdp": True}
    arguments = transformers.TrainingArguments(
        folder / "out",
        max_steps=10,
        learning_rate=1e-4,
        use_cpu=kind == "fsdp",
        ddp_backend="gloo",
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        **sharding,
    )
    model = transformers.AutoModelForCausalLM.from_config(config_of(kind))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(301, (200, 8))]
    check.publishing = PublishCallback(folder / "stream", dtype="bfloat16", check_replicas=True)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, callbacks=[check.publishing, check]
    )
    trainer.train(resume_from_checkpoint=resume)


def measure_memory(folder):
    import deepspeed

    deepspeed.init_distributed("gloo")
    config = {**ZERO3, "train_micro_batch_size_per_gpu": 1}
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = transformers.Qwen3ForCausalLM(FAMILIES["dense"](**LARGE))
    shards = [parameter.ds_tensor for parameter in model.parameters()]

    def publish():
        with ShardedPublisher(folder / "measured", dtype="bfloat16", threads=1) as publisher:
            for step in range(3):
                for shard in shards:
                    shard.data[step::100] *= 1.01
                publisher.publish(model, step)

    print(report_memory("ZeRO-3", sum(2 * shard.numel() for shard in shards), publish))


def train_and_resume(folder, kind):
    if kind == "fsdp":
        allow_fsdp_on_a_cpu()
    plain = transformers.AutoModelForCausalLM.from_config(config_of(kind), dtype=torch.bfloat16)
    check = Check(folder, plain)
    for resume in (False, True):
        train(folder, kind, check, resume)
    if dist.get_rank() == 0:
        check.workers.finish()


if __name__ == "__main__":
    folder, kind = Path(sys.argv[1]), sys.argv[2]
    torch.manual_seed(0)
    if kind == "memory":
        measure_memory(folder)
    else:
        train_and_resume(folder, kind)
    print("passed")
