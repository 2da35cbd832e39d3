"""The private names of vLLM."""

import vllm

from weightpulse._hooks.check import require

# verl pins this release, and does not run with the current one.
IS_0_24 = vllm.__version__.startswith("0.24.")

IN_BOTH = {
    "vllm.lora.worker_manager:WorkerLoRAManager": ["_load_adapter"],
    "vllm.model_executor.model_loader.reload.layerwise": ["_get_original_loader"],
    "vllm.v1.core.sched.scheduler:Scheduler": ["_pause_state", "_preempt_request"],
    "vllm.v1.engine.core:EngineCoreProc": ["_process_engine_step"],
    "vllm.v1.engine.core:DPEngineCoreProc": ["_has_global_unfinished_reqs"],
}
IN_CURRENT = {
    "vllm.distributed.weight_transfer.base:ModuleSource": ["_module"],
    "vllm.lora.model_manager:LRUCacheLoRAModelManager": [
        "_create_merged_loras_inplace",
        "_pin_lora_in_cpu_cache",
    ],
    "vllm.lora.request": ["_TensorLoRARequest"],
    "vllm.model_executor.model_loader.reload.lifecycle": ["_weight_update_active"],
    "vllm.v1.core.sched.scheduler:Scheduler": ["_get_local_prefix_cache_hit"],
    "vllm.v1.engine.core:EngineCore": ["_kv_cache_reclaimable", "_set_kv_cache_reclaimable"],
}
IN_0_24 = {"vllm.v1.engine.core_client:AsyncMPClient": ["_call_utility_async"]}
OPTIONAL = ["_adapter_manager", "_connectors", "_lora_tensors"]

require(IN_BOTH)
require(IN_0_24 if IS_0_24 else IN_CURRENT)
