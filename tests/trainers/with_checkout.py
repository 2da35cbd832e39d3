"""Trains the real actor of slime or miles on one rank, with our adapter and a real SGLang.

    PYTHONPATH=tests PYTHON -m trainers.with_checkout CHECKOUT MEGATRON

MEGATRON is a checkout of the Megatron-LM that the framework asks for. PYTHON has weightpulse,
Megatron Bridge, and what the framework imports on a CPU. Their arguments, actor, training step and
engine class are real. Plain calls stand in for Ray, and this file for their rollout manager.
"""

import importlib
import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from unittest import mock

import ray
import safetensors.torch
import tokenizers
import torch
import transformers

import weightpulse as wp
from support.engines import Sglang
from support.programs import ROOT, free_ports, isolated
from support.weights import bits
from trainers import checkout_cpu

FRAMEWORK = os.environ.get("WEIGHTPULSE_FRAMEWORK")
ROLLOUTS, SAMPLES = 3, 4
FLAGS = f"""
    --custom-megatron-init-path weightpulse.slime.use --sglang-admin-api-key {Sglang.key}
    --actor-num-nodes 1 --actor-num-gpus-per-node 1 --rollout-num-gpus-per-engine 1
    --num-rollout {ROLLOUTS} --rollout-batch-size 2 --n-samples-per-prompt 2
    --global-batch-size {SAMPLES} --micro-batch-size 1 --disable-rollout-global-dataset
    --use-kl-loss --kl-loss-coef 0.01 --lr 1e-4 --lr-decay-style constant
    --num-layers 2 --hidden-size 128 --ffn-hidden-size 256 --num-attention-heads 4 --kv-channels 32
    --group-query-attention --num-query-groups 2 --qk-layernorm --vocab-size 512 --swiglu
    --normalization RMSNorm --norm-epsilon 1e-6 --disable-bias-linear --position-embedding-type rope
    --rotary-base 10000 --untie-embeddings-and-output-weights --attention-dropout 0
    --hidden-dropout 0 --spec trainers.checkout_layers spec --transformer-impl local
    --distributed-backend gloo --use-cpu-initialization --no-rope-fusion --no-persist-layer-norm
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion
    --no-bias-dropout-fusion --use-distributed-optimizer
"""


class Handle:
    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return Namespace(remote=getattr(self._target, name))


def module(name):
    return importlib.import_module(f"{FRAMEWORK}.{name}")


def prepare(folder):
    """Save the actor and another model as its reference, and return the flags that name them."""
    from engines.run import save_model

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(512)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="w1", pad_token="w0"
    )
    for name in ("model", "reference"):
        tokenizer.save_pretrained(save_model("dense", folder / name))
    file = folder / "reference/model.safetensors"
    other = {name: each * 0.9 for name, each in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(other, file, {"format": "pt"})
    (folder / "config.yaml").write_text(f"weightpulse:\n  url: {folder}/stream\n")
    # A new job of miles starts its actor from the reference.
    own = {
        "slime": f"--ref-load {folder}/reference --load {folder}/model",
        "miles": f"--ref-load {folder}/model --rollout-external --rollout-num-gpus 1",
    }
    shared = f"--hf-checkpoint {folder}/model --custom-config-path {folder}/config.yaml"
    return f"{shared} {FLAGS} {own[FRAMEWORK]}".split()


def start_slime(kind, args, engines):
    """Return the actor, and its calls that train and that update the engines."""
    actor = kind(1, 0, "127.0.0.1", free_ports(1)[0])
    actor.init(args, "actor", with_ref=True)
    assert actor._active_model_tag == "ref"
    manager = mock.Mock()
    manager.get_updatable_engines_and_lock.side_effect = [
        (engines, None, new, [1], [0], [{}]) for new in [1] + [0] * ROLLOUTS
    ]
    actor.rollout_manager = Handle(manager)
    module("observability.timer").Timer().seq_lens = [8] * SAMPLES
    schedule = {
        "num_microbatches": [SAMPLES],
        "global_batch_sizes": [SAMPLES],
        "micro_batch_indices": [[each] for each in range(SAMPLES)],
        "rollout_mask_sums": torch.full([SAMPLES], 5.0),
        "rollout_ids": list(range(SAMPLES)),
    }
    return actor, lambda step, data: actor.train_actor(step, data | schedule), actor.update_weights


def start_miles(kind, args, engines):
    with mock.patch("miles.utils.object_store.init_instance"):
        actor = kind(args, 1, 0, "127.0.0.1", free_ports(1)[0], None, "actor", 0)
    replicas = module("utils.ft_utils.indep_dp").IndepDPInfo.create_trivial()
    actor.init(args, "actor", with_ref=True, indep_dp_info=replicas)
    actor.rollout_manager = Handle(mock.Mock())
    module("utils.timer").Timer().seq_lens = [8] * SAMPLES
    places = {"engine_gpu_counts": [1], "engine_gpu_offsets": [0], "rollout_engine_lock": None}

    def update():
        # miles then compares the engine's weight version with the updater's.
        with mock.patch.object(args, "ci_test", True):
            actor.update_weights(
                Namespace(rollout_engines=engines, has_new_engines=False, **places)
            )

    return actor, lambda *given: actor.train_actor(*given, witness_info=None, attempt=0), update


def roll_out(server, version):
    prompts = [[5, 81, index] for index in range(SAMPLES)]
    replies = [server.generate(5, prompt) for prompt in prompts]
    assert [each.versions for each in replies] == [[str(version)]] * SAMPLES
    return {
        "tokens": [torch.tensor(p + each.tokens) for p, each in zip(prompts, replies, strict=True)],
        "rollout_log_probs": [torch.tensor(each.logprobs) for each in replies],
        "loss_masks": [torch.ones(5, dtype=torch.int) for _ in replies],
        "response_lengths": [5] * SAMPLES,
        "total_lengths": [8] * SAMPLES,
        "truncated": [0] * SAMPLES,
        "sample_indices": list(range(SAMPLES)),
        "rewards": [1.0, -1.0, 1.0, -1.0],
        "raw_reward": [1, 0, 1, 0],
    }


def exported(actor):
    """The framework's own conversion of its own backup of the actor."""
    convert = module("backends.megatron_utils.megatron_to_hf").convert_to_hf
    return {
        name: tensor.clone()
        for own, whole in actor.weights_backuper.get("actor").items()
        for name, tensor in convert(actor.args, "qwen3", own, whole)
    }


def train(server):
    """Return the actor's weights and SGLang's own checksums, after each update."""
    args = module("utils.arguments").parse_args()
    engines = module("backends.sglang_utils.sglang_engine")
    # miles flushes an external server's cache without the key, and would try forever.
    wait = engines._wait_server_healthy
    engines._wait_server_healthy = lambda **given: wait(**given | {"api_key": server.key})
    engine = engines.SGLangEngine(args, 0, base_gpu_id=0, num_gpus_per_engine=1)
    engine.init(f"127.0.0.1:{server.port}", server.port, None, host="127.0.0.1")
    kind = module("backends.megatron_utils.actor").MegatronTrainRayActor
    start = start_slime if FRAMEWORK == "slime" else start_miles
    actor, take_step, update = start(kind, args, [Handle(engine)])

    # Their --check-weight-update-equal makes these calls, but without the key that they need.
    server.call("weights_checker", {"action": "snapshot"})
    server.call("weights_checker", {"action": "reset_tensors"})
    update()
    assert server.call("weights_checker", {"action": "compare"})["success"]
    history = [(exported(actor), server.checksums())]
    for step in range(ROLLOUTS):
        take_step(step, roll_out(server, actor.weight_updater.weight_version))
        update()
        history.append((exported(actor), server.checksums()))
    return history


def run(folder):
    sys.argv = ["train.py", *prepare(folder)]
    server = Sglang(folder / "model", "--sleep-on-idle", settings={"url": folder / "stream"})
    sys.argv += ["--rollout-external-engine-addrs", f"127.0.0.1:{server.port}"]
    checkout_cpu.install(FRAMEWORK)
    module("backends.megatron_utils.actor")
    ray.get, ray.get_gpu_ids = lambda reply: reply, lambda: [0]
    with server:
        history = train(server)
        assert len({each.digest for each in wp.inspect(folder / "stream").versions}) == ROLLOUTS + 1
        for step, (weights, held) in enumerate(history):
            wp.sync(folder / "stream", folder / "synced", step=step)
            (file,) = (folder / "synced").glob("*.safetensors")
            assert bits(safetensors.torch.load_file(file)) == bits(weights), step
            reload = {"model_path": str(folder / "synced")}
            assert server.call("update_weights_from_disk", reload)["success"]
            assert server.checksums() == held, step
    print("passed")


if __name__ == "__main__":
    checkout, megatron = (Path(each).resolve() for each in sys.argv[1:])
    if FRAMEWORK:
        with tempfile.TemporaryDirectory() as folder:
            run(Path(folder))
    else:
        output = isolated(
            *(sys.executable, "-m", "trainers.with_checkout", checkout, megatron),
            timeout=3600,
            PYTHONPATH=f"{ROOT}/tests:{checkout}:{megatron}",
            WEIGHTPULSE_FRAMEWORK="miles" if (checkout / "miles").is_dir() else "slime",
            **dict.fromkeys(["SLIME_HOST_IP", "MILES_HOST_IP"], "127.0.0.1"),
            **dict.fromkeys(["CUDA_DEVICE_MAX_CONNECTIONS", "TORCHDYNAMO_DISABLE"], 1),
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0,  # Ray then probes no route for its address.
            DO_NOT_TRACK=1,
            WANDB_MODE="disabled",
        )
        print(output.splitlines()[-1])
