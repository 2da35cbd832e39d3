"""Has an engine build and load checkpoints, and prints where it disagrees with quantised ones.

Each argument after the engine's name is a folder with the subfolder "plain", and others that hold
the same model quantised. No kernel runs, so the engine may take any format on a CPU.
"""

import json
import multiprocessing
import os
import re
import sys
import traceback
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.engines import Sglang, Vllm
from support.programs import free_ports


def build_vllm(folder):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.models import registry
    from vllm.utils.torch_utils import set_default_torch_dtype

    registry._run_in_subprocess = lambda work: work()
    config = EngineArgs(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        model_impl="vllm",
    ).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"tcp://127.0.0.1:{free_ports(1)[0]}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(vllm_config=config, model_config=config.model_config)
        yield model
        model.load_weights(loader.get_all_weights(config.model_config, model))


def build_sglang(folder):
    from sglang.srt import runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed.bootstrap import init_parallel_runtime
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.server_args import prepare_server_args

    options = ["--model-path", str(folder), "--skip-tokenizer-init", "--model-impl", "sglang"]
    arguments = prepare_server_args([*options, *Sglang.OPTIONS.split(), "--context-length", "64"])
    ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    init_parallel_runtime(server_args=arguments, device="cpu", dist_port=free_ports(1)[0])
    config, loader = ModelConfig.from_server_args(arguments), DefaultModelLoader(LoadConfig())
    model = loader.construct_model(model_config=config, device_config=DeviceConfig("cpu"))
    yield model
    loader.load_weights_only(model, loader._get_all_weights(config, model), torch.device("cpu"))


class Casts(TorchDispatchMode):
    """A loader silently casts codes to floats, and floats to codes."""

    def __init__(self):
        super().__init__()
        self.storages = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default:
            sorts = {t.is_floating_point() and t.element_size() > 1 for t in args[:2]}
            if len(sorts) > 1:
                self.storages.add(args[0].untyped_storage().data_ptr())
        return func(*args, **(kwargs or {}))


def load(build, folder):
    """Return the parameters, and the names of those that were cast or that nothing loaded."""
    steps = build(folder)
    model = next(steps)
    for each in model.parameters():
        if each.numel() > 2:
            each.data.view(torch.uint8).fill_(0x5A)
    with Casts() as casts:
        next(steps, None)
    # An engine fills in the order of columns and the shapes by itself.
    named = model.named_parameters()
    held = {n: p.data for n, p in named if p.numel() > 2 and not re.search("g_idx|_shape", n)}
    faults = {
        n: "cast" for n, t in held.items() if t.untyped_storage().data_ptr() in casts.storages
    }
    faults |= {
        n: "not loaded" for n, t in held.items() if (t.contiguous().view(torch.uint8) == 0x5A).all()
    }
    return held, faults


def in_child(build, folder):
    """An engine is set up once in a process."""

    def work():
        try:
            result = load(build, folder)
        except Exception:
            result = traceback.format_exc(-3)
        torch.save(result, folder.parents[1] / "result.pt")

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return torch.load(folder.parents[1] / "result.pt") if child.exitcode == 0 else "it crashed"


def disagreements(plain, quantized):
    if isinstance(quantized, str):
        yield quantized
        return
    (before, usual_faults), (after, faults) = plain, quantized
    yield from (f"{name} is {fault}" for name, fault in faults.items() - usual_faults.items())
    for name, codes in after.items():
        scales = after.get(f"{name}_scale_inv", after.get(f"{name}_scale"))
        if codes.dtype != torch.float8_e4m3fn or scales is None or name not in before:
            continue
        for axis in (-2, -1):
            side = 128 if f"{name}_scale_inv" in after else codes.shape[axis] // scales.shape[axis]
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, codes.shape[axis])
        wanted = before[name].float()
        if (
            wanted.shape == codes.shape
            and (codes.float() * scales - wanted).norm() > wanted.norm() / 20
        ):
            yield f"{name} has other values"


def main(engine, *families):
    build = {"vllm": build_vllm, "sglang": build_sglang}[engine]
    os.environ.update({"vllm": Vllm, "sglang": Sglang}[engine].VARIABLES)
    # The children then start with these imported.
    if engine == "vllm":
        import vllm.engine.arg_utils
        import vllm.model_executor.models.qwen3_vl_moe

        vllm.plugins.load_general_plugins()
    else:
        import sglang.srt.distributed.bootstrap
        import sglang.srt.model_loader.loader
        import sglang.srt.models.registry
        import sglang.srt.plugins

        sglang.srt.plugins.load_plugins()
    for family in map(Path, families):
        plain = in_child(build, family / "plain")
        unloaded = [] if isinstance(plain, str) else [n for n in plain[1] if plain[0][n].dim() > 1]
        found = {"plain": [plain] if isinstance(plain, str) else unloaded}
        for folder in family.iterdir():
            if folder.is_dir() and folder.name != "plain" and not found["plain"]:
                found[folder.name] = list(disagreements(plain, in_child(build, folder)))
        print("loaded:", json.dumps([family.name, found]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
