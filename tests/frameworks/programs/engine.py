"""A tensor-parallel engine behind vLLM's routes: two worker processes and a server thread."""

import importlib
import multiprocessing
import os
import threading
from types import SimpleNamespace

from safetensors.torch import load, save

from support.programs import is_listening, wait_for
from support.weights import bits

KIND = os.environ.get("WEIGHTPULSE_ENGINE", "stand_in_engine")
WRITES = {"weightpulse_commit", "update_weights"}


def work(pipe, folder, rank, size):
    worker = importlib.import_module(KIND).Worker(folder, rank, size)
    model = worker.get_model()
    load_weights, faults, loaded = model.load_weights, [], []

    def load_some(weights, **options):
        """Writes one tensor before any fault, which leaves the model mixed."""
        weights = list(weights)
        loaded.extend(name for name, _ in weights)
        if faults and weights:
            load_weights(weights[:1], **options)
            raise faults.pop()
        return load_weights(weights, **options)

    def holds(weights):
        expected = worker.loaded_from(load(weights))
        return bits(dict(model.named_parameters())) == bits(dict(expected.named_parameters()))

    def take_loaded():
        names, loaded[:] = list(loaded), []
        return names

    def use_kernel(name):
        model.quant_method = SimpleNamespace(unquantized_backend=SimpleNamespace(name=name))

    model.load_weights = load_some
    own = {
        "holds": holds,
        "take_loaded": take_loaded,
        "discard": lambda: [p.detach().zero_().numel() for p in model.parameters()],
        "use_kernel": use_kernel,
        "fail": lambda errors: faults.extend(errors if rank else []),
    }
    while True:
        method, args, kwargs = pipe.recv()
        try:
            pipe.send((None, (own.get(method) or getattr(worker, method))(*args, **kwargs)))
        except Exception as error:
            pipe.send((repr(error), None))


class Engine:
    """`events` lists what was asked of it, in order."""

    def __init__(self, folder, port=8000, size=2):
        self.address, self.backend, self.events, self.is_paused = (
            f"http://127.0.0.1:{port}",
            "nccl",
            [],
            False,
        )
        self.replicas = 1
        self.pipes, context = [], multiprocessing.get_context("spawn")
        for rank in range(size):
            ours, theirs = context.Pipe()
            context.Process(target=work, args=(theirs, folder, rank, size), daemon=True).start()
            self.pipes.append(ours)
        threading.Thread(
            target=importlib.import_module(KIND).serve, args=(self, port), daemon=True
        ).start()
        wait_for(lambda: is_listening(port), 300)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        assert self.is_paused or method not in WRITES
        self.events.append(method)
        for pipe in self.pipes:
            pipe.send((method, args, kwargs or {}))
        errors, results = zip(*[pipe.recv() for pipe in self.pipes], strict=True)
        if any(errors):
            raise RuntimeError(errors)
        return list(results)

    def server_info(self, config_format="json"):
        model = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
        return {
            "vllm_config": {
                "weight_transfer_config": {"backend": self.backend},
                "model_config": model,
                "parallel_config": {"data_parallel_size": self.replicas},
            }
        }

    def pause_generation(self, mode, clear_cache):
        self.events.append("pause")
        self.is_paused = True

    def resume_generation(self):
        self.events.append("resume")
        self.is_paused = False

    def reset_encoder_cache(self):
        self.events.append("reset encoder")

    def reset_prefix_cache(self, reset_running_requests, reset_external=False):
        self.events.append("reset")
        return reset_running_requests

    def holds(self, weights):
        """Whether every rank has the bits that a dense load of `weights` gives."""
        data = save({name: tensor.detach().bfloat16().clone() for name, tensor in weights.items()})
        return all(self.collective_rpc("holds", args=[data]))
