"""vLLM's own Worker, model, loaders and routes, on a platform that has no kernels."""

from contextlib import ExitStack
from types import SimpleNamespace

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum


class BarePlatform(Platform):
    """Unlike vLLM's CPU platform, it leaves weights as a GPU does, without repacking them."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def is_pin_memory_available(cls):
        return False


vllm.platforms._current_platform = BarePlatform()
torch.accelerator.synchronize = lambda: None


def Worker(folder, rank, size):
    from vllm import config, distributed, plugins
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import reload_weights

    from weightpulse.vllm import WorkerExtension

    plugins.load_general_plugins()
    settings = config.VllmConfig(
        model_config=config.ModelConfig(
            str(folder), skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16"
        ),
        device_config=config.DeviceConfig("cpu"),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=size, distributed_executor_backend="mp"
        ),
        weight_transfer_config=config.WeightTransferConfig("weightpulse"),
    )

    def loaded_from(weights):
        settings.compilation_config.static_forward_context.clear()
        with config.set_current_vllm_config(settings):
            model = initialize_model(settings)
            model.load_weights(weights.items())
        return model

    with config.set_current_vllm_config(settings):
        distributed.init_distributed_environment(size, rank, "tcp://127.0.0.1:29400", 0, "gloo")
        distributed.initialize_model_parallel(size, 1)
    torch.set_default_dtype(torch.bfloat16)
    model = loaded_from({})
    assert not any(
        hasattr(gpu_worker.Worker, name)
        for name in dir(WorkerExtension)
        if not name.startswith("__")
    )
    worker = object.__new__(type("Worker", (gpu_worker.Worker, WorkerExtension), {}))
    vars(worker).update(
        vllm_config=settings,
        device=torch.device("cpu"),
        loaded_from=loaded_from,
        model_runner=SimpleNamespace(
            get_model=lambda: model,
            on_target_weights_replaced=lambda: None,
            reload_weights=lambda *arguments: reload_weights(settings, model, *arguments),
        ),
        weight_transfer_engine=WeightTransferEngineFactory.create_engine(
            settings.weight_transfer_config, settings, torch.device("cpu"), model
        ),
        _weight_update_active=False,
        _weight_update_is_draft=False,
        _incomplete_weight_updates=set(),
        _kv_cache_reclaimable=False,
        _weight_update_kv_cache_loan=ExitStack(),
    )
    return worker


def serve(engine, port):
    import fastapi
    import uvicorn
    from vllm.entrypoints.rl.online import api_router as online
    from vllm.entrypoints.serve.dev.cache import api_router as cache
    from vllm.entrypoints.serve.dev.rpc import api_router as rpc

    calls = {
        "init_weight_transfer_engine": lambda request: engine.collective_rpc(
            "init_weight_transfer_engine", args=[request.init_info]
        ),
        "start_weight_update": lambda: engine.collective_rpc("start_weight_update"),
        "update_weights": lambda request: engine.collective_rpc(
            "update_weights", args=[request.update_info]
        ),
        "finish_weight_update": lambda version: engine.collective_rpc("finish_weight_update"),
    }

    class AsyncEngine:
        def __getattr__(self, name):
            async def call(*arguments, **keywords):
                return (calls.get(name) or getattr(engine, name))(*arguments, **keywords)

            return call

    app = fastapi.FastAPI()
    app.state.engine_client = AsyncEngine()
    app.get("/server_info")(engine.server_info)
    for module in (online, cache, rpc):
        app.include_router(module.router)
    uvicorn.run(app, host="127.0.0.1", port=port, log_level="critical")
