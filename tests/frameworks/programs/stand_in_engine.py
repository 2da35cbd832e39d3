"""A worker and an HTTP front for the stand-in vLLM."""

import importlib
import json
import random
import re
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import entry_points
from types import SimpleNamespace
from urllib.parse import parse_qsl

import torch
import vllm
from safetensors.torch import load_file

from weightpulse.vllm import WorkerExtension


class Model:
    """Fuses q, k and v, and gate and up, and keeps one rank's slice of each matrix."""

    def __init__(self, folder, rank, size):
        self.rank, self.size, self.reloaded = rank, size, None
        self.places, lengths = {}, {}
        for name, tensor in load_file(f"{folder}/model.safetensors").items():
            fused = re.sub("(gate|up)_proj", "gate_up_proj", re.sub("[qkv]_proj", "qkv_proj", name))
            start = lengths.get(fused, 0)
            lengths[fused] = start + self.own_slice(name, tensor).numel()
            self.places[name] = fused, slice(start, lengths[fused])
        self.fused = {
            name: torch.zeros(length, dtype=torch.bfloat16) for name, length in lengths.items()
        }

    def own_slice(self, name, tensor):
        if "norm" in name:
            return tensor
        return tensor.tensor_split(self.size, int("o_proj" in name or "down_proj" in name))[
            self.rank
        ].flatten()

    def named_parameters(self):
        return self.fused.items()

    def parameters(self):
        return self.fused.values()

    def modules(self):
        return [self]

    def load_weights(self, weights, skip_nan=False):
        for name, tensor in weights:
            if name == "lm_head.weight" and name not in self.places:
                continue
            fused, place = self.places[name]
            old, new = self.fused[fused][place], self.own_slice(name, tensor).bfloat16()
            old.copy_(torch.where(new.isnan(), old, new) if skip_nan else new)
            if self.reloaded is not None:
                self.reloaded.add(name)


class Worker(WorkerExtension):
    def __init__(self, folder, rank, size):
        self.new_model = lambda: Model(folder, rank, size)
        self.model, self.device, self.is_updating = self.new_model(), torch.device("cpu"), False
        self.vllm_config = SimpleNamespace(model_config=SimpleNamespace(quantization=None))
        self.model_runner = SimpleNamespace(on_target_weights_replaced=lambda: None)
        for _ in range(2):
            entry_points(group="vllm.general_plugins")["weightpulse"].load()()
        module, name = vllm.Factory._registry["weightpulse"]
        self.engine = getattr(importlib.import_module(module), name)(
            None, self.vllm_config, self.device, self.model
        )

    def get_model(self):
        return self.model

    def loaded_from(self, weights):
        model = self.new_model()
        model.load_weights(weights.items())
        return model

    def reload_weights(self, weights_iterator=None, weights_path=None):
        vllm.start_reload(self.model)
        self.model.load_weights(
            weights_iterator or load_file(f"{weights_path}/model.safetensors").items()
        )
        vllm.finish_reload(self.model, None, None)

    def init_weight_transfer_engine(self, init_info):
        self.engine.init_transfer_engine(self.engine.init_info_cls(**init_info))

    def start_weight_update(self):
        assert not self.is_updating
        self.engine.start_weight_update()
        self.is_updating = True

    def update_weights(self, update_info):
        assert self.is_updating
        self.is_updating = False
        self.engine.receive_weights(self.engine.update_info_cls(**update_info))
        self.is_updating = True

    def finish_weight_update(self):
        assert self.is_updating
        self.is_updating = False
        self.engine.finish_weight_update()


def completions(prompt, n, max_tokens, **_):
    """Random tokens: the stand-in computes nothing."""
    choices = []
    for ids in (ids for ids in prompt for _ in range(n)):
        tokens = [random.randrange(100, 200) for _ in range(max_tokens)]
        logprobs = {
            "tokens": [f"token_id:{t}" for t in tokens],
            "token_logprobs": [-5.0] * max_tokens,
            "top_logprobs": [None] * max_tokens,
        }
        choices.append({"prompt_token_ids": ids, "token_ids": tokens, "logprobs": logprobs})
    return {"choices": choices}


def serve(engine, port):
    def everywhere(method):
        return lambda weight_version=None, **body: {
            "results": engine.collective_rpc(method, kwargs=body)
        }

    def reset(reset_running_requests="false"):
        return {"success": engine.reset_prefix_cache(reset_running_requests == "true")}

    session = (
        "init_weight_transfer_engine",
        "start_weight_update",
        "update_weights",
        "finish_weight_update",
    )
    routes = {
        "health": dict,
        "v1/models": lambda: {"data": [{"id": "stand-in"}]},
        "v1/completions": completions,
        "server_info": engine.server_info,
        "pause": engine.pause_generation,
        "resume": engine.resume_generation,
        "reset_encoder_cache": engine.reset_encoder_cache,
        "reset_prefix_cache": reset,
        "collective_rpc": lambda **body: {"results": engine.collective_rpc(**body)},
        **{name: everywhere(name) for name in session},
    }

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            route, _, query = self.path[1:].partition("?")
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            try:
                status, reply = 200, routes[route](**body, **dict(parse_qsl(query)))
            except Exception as error:
                status, reply = 500 if route in routes else 404, {"error": repr(error)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply or {}).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    HTTPServer(("127.0.0.1", port), Handler).serve_forever()
