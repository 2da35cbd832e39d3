"""verl's extension of vLLM's workers, with the tests' probe."""

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension

from engines.probe import Probe


class Extension(vLLMColocateWorkerExtension, Probe):
    pass
