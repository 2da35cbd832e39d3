"""Puts updates into one worker's model, through the model's own loader."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
from vllm.model_executor.model_loader import weight_utils
from vllm.model_executor.model_loader.checkpoint_weight_patch import (
    CheckpointWeightPatch,
    load_checkpoint_weight_patches,
)

from weightpulse._api.engine import EngineSubscriber, EngineUpdate, TensorChanges
from weightpulse._devices.transfer import as_integers
from weightpulse._errors import Conflict, InvalidArgument

Reload = Callable[[Iterator[tuple[str, torch.Tensor]]], object]
# A relay or a cache may show a version some time after its commit.
_WAIT_SECONDS = 60


class Loader:
    """Downloads on a thread of its own, so the engine goes on generating."""

    def __init__(self, settings: dict[str, Any], model: torch.nn.Module, model_config: Any) -> None:
        self.settings = settings
        self._subscriber = EngineSubscriber(**settings)
        self._model = model
        self._checksums: list[int] = []
        # Quantising makes each stored value depend on its neighbours.
        self._always_complete = model_config.quantization is not None or _rearranges_experts(model)
        self._fetching: (
            tuple[int, bool, Future[tuple[EngineUpdate | None, list[TensorChanges]]]] | None
        ) = None

    def fetch(self, sequence: int, complete: bool, *, wait: bool) -> bool:
        """Start the download unless it has been started, and return whether it is done."""
        if not self._fetching or self._fetching[:2] != (sequence, complete):
            self._fetching = sequence, complete, Future()
            # Sleep or another reload may have replaced the weights since the last commit.
            needs_all = (
                complete or self._always_complete or _checksums(self._model) != self._checksums
            )
            arguments = sequence, needs_all, self._fetching[2]
            threading.Thread(target=self._download, args=arguments, daemon=True).start()
        future = self._fetching[2]
        if (wait or future.done()) and future.exception():
            self._fetching = None
            future.result()
        return future.done()

    def commit(self, sequence: int, device: torch.device, reload: Reload) -> None:
        if not self._fetching or self._fetching[0] != sequence:
            raise InvalidArgument(f"version {sequence} has not been fetched")
        future, self._fetching = self._fetching[2], None
        update, changes = future.result()
        if update is None:
            return
        if update.is_complete:
            update.commit(lambda: reload(update.tensors()))
        else:
            update.commit(lambda: self._patch(device, changes))
        self._checksums = _checksums(self._model)

    def _download(
        self,
        sequence: int,
        complete: bool,
        future: Future[tuple[EngineUpdate | None, list[TensorChanges]]],
    ) -> None:
        try:
            try:
                update = self._subscriber.fetch(_WAIT_SECONDS, sequence=sequence, complete=complete)
            except Conflict:
                self._subscriber = EngineSubscriber(**self.settings)  # A new run has the old URL.
                update = self._subscriber.fetch(_WAIT_SECONDS, sequence=sequence)
            changes = list(update.changes()) if update and not update.is_complete else []
            if not all(map(_suits_the_sparse_loader, changes)):
                update, changes = self._subscriber.fetch(sequence=sequence, complete=True), []
            future.set_result((update, changes))
        except Exception as error:
            future.set_exception(error)

    def _patch(self, device: torch.device, changes: list[TensorChanges]) -> None:
        def patch(change: TensorChanges) -> Any:
            values = change.values.view(-1)
            if change.positions is None:
                return CheckpointWeightPatch(change.name, change.shape, values.dtype, values)
            return CheckpointWeightPatch(
                change.name,
                change.shape,
                values.dtype,
                values.to(device),
                change.positions.to(device),
            )

        try:
            for whole in (True, False):
                patches = [
                    patch(change) for change in changes if (change.positions is None) == whole
                ]
                load_checkpoint_weight_patches(self._model, patches, validate_unique_indices=False)
        except NotImplementedError:
            self._always_complete = True  # This model's loader does more than copy.
            raise
        weight_utils.finalize_model_weights(self._model)


def _rearranges_experts(model: torch.nn.Module) -> bool:
    """Most of vLLM's expert kernels permute the weights after loading, and keep their shape."""
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    kernels = (getattr(method, "unquantized_backend", None) for method in methods)
    return any(kernel is not None and "TRITON" not in kernel.name for kernel in kernels)


def _checksums(model: torch.nn.Module) -> list[int]:
    """Sums that wrap, since wider ones would copy each tensor."""
    views = [as_integers(p.detach()) for p in model.parameters()]
    return [int(total) for total in [view.sum(dtype=view.dtype) for view in views]]


def _suits_the_sparse_loader(change: TensorChanges) -> bool:
    """It marks what has not changed with NaN."""
    values = change.values
    return change.positions is None or (
        values.is_floating_point() and not values.float().isnan().any()
    )
