"""Takes the place of RLlib's sync from learner to env runners."""

import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import ray
import torch
from ray.rllib.core import COMPONENT_RL_MODULE
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from weightpulse import _core
from weightpulse._api.patch import digest
from weightpulse._api.publisher import Publisher
from weightpulse._api.store import open_store
from weightpulse._api.stream import Retention, inspect
from weightpulse._api.subscriber import Subscriber
from weightpulse._errors import InvalidArgument, NotFound
from weightpulse._hooks import rllib as _checked  # noqa: F401

__all__ = ["use"]

Config = TypeVar("Config")
_RETENTION = Retention(versions=8, grace=10)
_CALL_SECONDS = 120


def use(config: Config, *, dtype: object = None, keep: str | Iterable[str] = ()) -> Config:
    """Make an AlgorithmConfig sync by patches. Call it after the config's other settings.

    The sync is lossless unless `dtype` is "bfloat16" or "float16", which rounds the policy that the
    runners act with. Runners log what they download as the metric "weightpulse_bytes".
    """
    settings: Any = config
    if (
        not settings.enable_env_runner_and_connector_v2
        or settings.output
        or settings.offline_evaluation_interval
    ):
        raise InvalidArgument(
            "this needs RLlib's new API stack, without recording or offline evaluation"
        )
    default_runner = MultiAgentEnvRunner if settings.is_multi_agent else SingleAgentEnvRunner
    learner, runner = settings.learner_class, settings.env_runner_cls or default_runner
    if issubclass(learner, _Learner):
        raise InvalidArgument("this config already syncs by patches")
    cast = {"dtype": dtype, "keep": [keep] if isinstance(keep, str) else list(keep)}
    settings.learners(
        learner_class=type(learner.__name__, (_Learner, learner), {"_weightpulse_cast": cast})
    )
    settings.env_runners(env_runner_cls=type(runner.__name__, (_Runner, runner), {}))
    return config


class _Keeper:
    """The actor that holds one module's stream in memory."""

    def __init__(self) -> None:
        self._store = open_store("memory://rllib")

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._store, method)(*arguments)


class _ActorStore:
    name = "the learner's stream"

    def __init__(self, keeper: Any) -> None:
        self._keeper = keeper
        self.downloaded = 0

    def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes | None:
        data: bytes | None = self._call("get", key, offset, length)
        self.downloaded += len(data or b"")
        return data

    def put(self, key: str, chunks: Iterable[bytes]) -> None:
        self._call("put", key, list(chunks))

    def create(self, key: str, chunks: Iterable[bytes]) -> bool:
        return bool(self._call("create", key, list(chunks)))

    def remove(self, key: str) -> None:
        self._call("remove", key)

    def list(self, folder: str) -> Sequence[str]:
        return tuple(self._call("list", folder))

    def _call(self, *arguments: Any) -> Any:
        return ray.get(self._keeper.call.remote(*arguments), timeout=_CALL_SECONDS)


@dataclass(frozen=True)
class _Reference:
    """Is sent in place of a module's weights. `step` is RLlib's sequence number for them."""

    keeper: Any
    step: int


class _Sender:
    def __init__(self, cast: dict[str, Any]) -> None:
        self._keeper = ray.remote(num_cpus=0)(_Keeper).remote()
        # Runners may ask for a version as soon as they hear of it, so it is committed first.
        self._publisher = Publisher(
            _ActorStore(self._keeper), background=False, retention=_RETENTION, threads=1, **cast
        )
        self._sent: tuple[int, str] | None = None

    def send(self, state: dict[str, Any], step: int) -> _Reference:
        # RLlib turns 0-d tensors into Python numbers.
        arrays = {
            name: np.asarray(value) if isinstance(value, (int, float)) else value
            for name, value in state.items()
        }
        if (version := (step, digest(arrays, 1))) != self._sent:
            self._publisher.publish(arrays, step)
            self._sent = version
        return _Reference(self._keeper, step)


class _Receiver:
    def __init__(self, keeper: Any) -> None:
        self.keeper = keeper
        self.store = _ActorStore(keeper)
        self._weights = {
            tensor.name: torch.zeros(
                tensor.shape, dtype=getattr(torch, _core.framework_dtype(tensor.dtype))
            )
            for tensor in inspect(self.store).tensors
        }
        self.subscriber = Subscriber(self.store, self._weights, threads=1)

    def state(self) -> dict[str, Any]:
        widened = {
            name: t.float() if t.dtype == torch.bfloat16 else t.clone()
            for name, t in self._weights.items()
        }
        return {name: t.numpy() if t.ndim else t.item() for name, t in widened.items()}


class _Learner:
    """Replaces inference-only weights by references. Checkpoints still get the full state."""

    _weightpulse_cast: dict[str, Any]

    @functools.cached_property
    def _weightpulse_senders(self) -> tuple[threading.Lock, dict[str, _Sender]]:
        return threading.Lock(), {}

    def get_state(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state(*arguments, **keywords)  # type: ignore[misc]
        if keywords.get("inference_only") and COMPONENT_RL_MODULE in state:
            lock, senders = self._weightpulse_senders
            modules = state[COMPONENT_RL_MODULE]
            with lock:
                for module in modules.keys() - senders.keys():
                    senders[module] = _Sender(self._weightpulse_cast)
                state[COMPONENT_RL_MODULE] = {
                    module: senders[module].send(own, state[WEIGHTS_SEQ_NO])
                    for module, own in modules.items()
                }
        return state


class _Runner:
    config: Any
    metrics: Any
    _weights_seq_no: int

    @functools.cached_property
    def _weightpulse_receivers(self) -> dict[str, _Receiver]:
        return {}

    def sample(self, *arguments: Any, **keywords: Any) -> Any:
        """Fetch before sampling, since RLlib drops an update for a runner that is busy."""
        receivers = {} if self.config.in_evaluation else self._weightpulse_receivers
        newer = {
            module: update
            for module, each in receivers.items()
            if (update := each.subscriber.fetch())
        }
        for update in newer.values():
            update.commit()
        if newer:
            # Modules are published one by one and their steps may differ. Sequence number 0 makes
            # RLlib load them regardless.
            step = max(update.version.step for update in newer.values())
            self.set_state(
                {
                    COMPONENT_RL_MODULE: {module: receivers[module].state() for module in newer},
                    WEIGHTS_SEQ_NO: 0,
                }
            )
            self._weights_seq_no = step
        for each in self._weightpulse_receivers.values():
            self.metrics.log_value("weightpulse_bytes", each.store.downloaded, reduce="sum")
            each.store.downloaded = 0
        return super().sample(*arguments, **keywords)  # type: ignore[misc]

    def set_state(self, state: dict[str, Any]) -> None:
        number = state.get(WEIGHTS_SEQ_NO, 0)
        if COMPONENT_RL_MODULE in state and (number == 0 or number > self._weights_seq_no):
            modules = state[COMPONENT_RL_MODULE]
            modules = ray.get(modules) if isinstance(modules, ray.ObjectRef) else modules
            state = {
                **state,
                COMPONENT_RL_MODULE: {
                    key: self._weightpulse_resolve(key, own) for key, own in modules.items()
                },
            }
        super().set_state(state)  # type: ignore[misc]

    def _weightpulse_resolve(self, module: str, state: Any) -> Any:
        if not isinstance(state, _Reference):
            return state
        receivers = self._weightpulse_receivers
        if module not in receivers or receivers[module].keeper != state.keeper:
            receivers[module] = _Receiver(state.keeper)
        receiver = receivers[module]
        try:
            receiver.subscriber.sync(step=state.step)
        except NotFound:
            receiver.subscriber.sync()  # That version was pruned while this runner was busy.
        return receiver.state()
