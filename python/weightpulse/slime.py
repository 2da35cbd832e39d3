"""slime and miles: a weight updater that their own configuration chooses.

Run with the source of slime 624b824 and of miles 31f1ca9.
"""

import copy
import importlib
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from weightpulse._api.publisher import Published
from weightpulse._devices.bits import as_integers
from weightpulse._errors import InvalidArgument, UnsupportedFormat
from weightpulse._hooks.check import require
from weightpulse._hooks.slime import NEEDED
from weightpulse.megatron import shards
from weightpulse.sglang import Client
from weightpulse.torch import Shard, ShardedPublisher
from weightpulse.torch._group import Group

try:
    import ray
    from megatron.bridge import AutoBridge
except ImportError as error:
    raise ImportError(f"weightpulse.slime needs Ray and Megatron Bridge: {error}") from error

__all__ = ["use"]

_BACKENDS = {name: f"{name}.backends.megatron_utils" for name in ("slime", "miles")}


def use(args: Any) -> None:
    """Replace the actor's weight updater. Name this function in `--custom-megatron-init-path`.

    The file of `--custom-config-path` gives the settings under the key `weightpulse`: the stream's
    `url`, keywords for Client under `worker`, and any others for ShardedPublisher.
    """
    running = [name for name, backend in _BACKENDS.items() if f"{backend}.actor" in sys.modules]
    if len(running) != 1:
        raise InvalidArgument("only the Megatron actor of either slime or miles may call this")
    (framework,) = running
    require({f"{_BACKENDS[framework]}.{place}": names for place, names in NEEDED.items()})
    _check_arguments(args, framework)
    _backend(framework, "actor").MegatronTrainRayActor.weight_updater = _Replacement(framework)


def _backend(framework: str, module: str) -> Any:
    return importlib.import_module(f"{_BACKENDS[framework]}.{module}")


def _check_arguments(args: Any, framework: str) -> None:
    given = vars(args)
    if not isinstance(given.get("weightpulse"), Mapping) or not args.weightpulse.get("url"):
        raise InvalidArgument(
            'the file of --custom-config-path must name the stream, as "weightpulse: {url: URL}"'
        )
    if args.colocate:
        raise InvalidArgument(
            f"with --colocate, {framework} hands the weights over on the GPU; leave weightpulse out"
        )
    # Only slime wakes its actor for an update, and only in a job that has a critic.
    if args.offload_train and not (framework == "slime" and args.use_critic):
        raise InvalidArgument(
            "with --offload-train, the actor has released its weights at each update; leave it out"
        )
    if given.get("lora_rank") or given.get("lora_adapter_path") or given.get("multi_lora"):
        raise UnsupportedFormat("Megatron's shards hold no LoRA adapter; leave weightpulse out")
    defaults = {
        "update_weight_mode": "full",
        "update_weight_transport": "nccl",
        "update_weight_transfer_mode": "broadcast",
    }
    for name, default in defaults.items():
        if given.get(name, default) != default:
            flag = "--" + name.replace("_", "-")
            raise InvalidArgument(f"{flag} {given[name]} chooses another updater; leave it out")


class _Replacement:
    """Puts our updater in place of the one that the actor sets, since there is no registry."""

    def __init__(self, framework: str) -> None:
        self._framework = framework

    def __set__(self, actor: Any, _: object) -> None:
        vars(actor)["weight_updater"] = _Updater(actor, self._framework)


class _Updater:
    """Every rank of the actor calls each method.

    Attributes:
        weight_version: The stream's sequence number, which the servers also put in their replies.
    """

    def __init__(self, actor: Any, framework: str) -> None:
        self._actor, self._framework = actor, framework
        args = actor.args
        self._options = dict(args.weightpulse)
        key = vars(args).get("sglang_admin_api_key") or vars(args).get("sglang_api_key") or ""
        worker = self._options.pop("worker", None) or {}
        self._worker = {"url": self._options["url"], "api_key": key, **worker}
        if Path(args.hf_checkpoint).is_dir():
            self._options.setdefault("files", args.hf_checkpoint)
        if getattr(actor.hf_config, "quantization_config", None):
            self._options.setdefault("quantize", args.hf_checkpoint)
        self._bridge = AutoBridge.from_hf_pretrained(args.hf_checkpoint, trust_remote_code=True)
        self._group = Group(None)
        self._publisher: ShardedPublisher | None = None
        self._engines: Sequence[Any] | None = None
        self._metrics: dict[str, float] = {}
        self.weight_version = 0

    def connect_rollout_engines(self, engines: Sequence[Any], _: object, **__: object) -> None:
        self._engines = list(engines)

    def is_rollout_engines_fresh(self) -> bool:
        return self._engines is not None

    def mark_engine_connection_stale(self) -> None:
        """miles has regrouped its replicas, and another of them may publish before this one."""
        self._engines = self._publisher = None

    def pop_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def update_weights(self) -> None:
        """Publish the actor, and return once every server has proved that it holds it."""
        if self._engines is None:
            raise InvalidArgument(f"{self._framework} has not said which engines to update")
        started = time.perf_counter()
        # slime's model still holds the last checkpoint that it loaded, such as the reference.
        if self._actor._active_model_tag != "actor":
            self._actor._switch_model("actor")
        own = self._group.together(lambda: shards(self._actor.model, self._bridge))
        if not self._publisher:
            self._group.together(lambda: self._check_export(own))
            self._publisher = ShardedPublisher(**self._options)
        newest = self._publisher.flush()
        published = self._publisher.publish(own, newest.step + 1 if newest else 0)
        self._publisher.flush()
        uploaded = time.perf_counter()
        pause = self._group.together(lambda: self._update_servers(published))
        self.weight_version = published.sequence
        self._metrics = {
            "weightpulse/sequence": published.sequence,
            "weightpulse/bytes": published.bytes,
            "weightpulse/dense_bytes": published.dense_bytes,
            "weightpulse/changed": published.changed / max(1, published.elements),
            "weightpulse/publish_s": uploaded - started,
            "weightpulse/update_s": time.perf_counter() - uploaded,
            "weightpulse/pause_s": pause,
        }

    def _update_servers(self, published: Published) -> float:
        """Rank 0 calls the servers. Every rank gets their longest pause, since any may log it."""

        def update(engine: Any) -> float:
            if self._framework == "slime":
                address = ray.get(engine.get_url.remote())
            else:
                address = ray.get(engine.get_topology_info.remote())["url"]
            client = Client(address, **self._worker)
            return client.update(published.sequence, digest=published.digest).pause

        pause = 0.0
        if self._group.rank == 0 and self._engines:
            with ThreadPoolExecutor(len(self._engines)) as pool:
                pause = max(pool.map(update, self._engines))
        return float(self._group.native.exchange(str(pause).encode())[0])

    def _check_export(self, own: Mapping[str, list[Shard]]) -> None:
        """The framework built this model, and may lay a tensor out otherwise than Bridge thinks."""
        agreed = {
            name
            for name, whole in self._export()
            if all(_is_part(each, whole) for each in own.get(name, ()))
        }
        if others := own.keys() - agreed:
            raise UnsupportedFormat(
                f'{self._framework} and Megatron Bridge do not export "{min(others)}" alike, '
                "so weightpulse cannot publish this model's shards"
            )

    def _export(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The framework's own conversion of each tensor that this rank has a part of."""
        args = copy.copy(self._actor.args)
        args.vocab_size = self._bridge.hf_pretrained.config.vocab_size
        family = args.model_name or type(self._actor.hf_config).__name__.lower()
        common = _backend(self._framework, "update_weight.common")
        convert = _backend(self._framework, "megatron_to_hf").convert_to_hf
        leading = [args] if self._framework == "miles" else []
        for name, tensor in common.named_params_and_buffers(args, self._actor.model):
            yield from convert(args, family, name, common.all_gather_param(*leading, name, tensor))


def _is_part(shard: Shard, whole: torch.Tensor) -> bool:
    if (tuple(whole.shape), whole.dtype) != (tuple(shard.shape), shard.tensor.dtype):
        return False
    box = tuple(slice(at, at + n) for at, n in zip(shard.offset, shard.tensor.shape, strict=True))
    return torch.equal(as_integers(whole[box]), as_integers(shard.tensor))
