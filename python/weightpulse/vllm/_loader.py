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

from weightpulse._engine import Change, EngineSubscriber, EngineUpdate
from weightpulse._errors import InvalidArgument

Reload = Callable[[Iterator[tuple[str, torch.Tensor]]], object]
# A relay or a cache may show a version some time after its commit.
_WAIT_SECONDS = 60


class Loader:
    """Downloads on a thread of its own, so the engine goes on generating."""

    def __init__(self, settings: dict[str, Any], model_config: Any) -> None:
        self.settings = settings
        self._subscriber = EngineSubscriber(**settings)
        # Quantising makes each stored value depend on its neighbours.
        self._dense = model_config.quantization is not None
        self._fetching: (
            tuple[int, bool, Future[tuple[EngineUpdate | None, list[Change]]]] | None
        ) = None

    def fetch(self, sequence: int, complete: bool, *, wait: bool) -> bool:
        """Start the download unless it has been started, and return whether it is done."""
        if not self._fetching or self._fetching[:2] != (sequence, complete):
            self._fetching = sequence, complete, Future()
            threading.Thread(target=self._download, args=self._fetching, daemon=True).start()
        future = self._fetching[2]
        if (wait or future.done()) and future.exception():
            self._fetching = None
            future.result()
        return future.done()

    def commit(
        self, sequence: int, model: torch.nn.Module, device: torch.device, reload: Reload
    ) -> None:
        if not self._fetching or self._fetching[0] != sequence:
            raise InvalidArgument(f"version {sequence} has not been fetched")
        future, self._fetching = self._fetching[2], None
        update, changes = future.result()
        if update is None:
            return
        if update.is_complete:
            update.commit(lambda: reload(update.tensors()))
        else:
            update.commit(lambda: self._patch(model, device, changes))

    def _download(
        self,
        sequence: int,
        complete: bool,
        future: Future[tuple[EngineUpdate | None, list[Change]]],
    ) -> None:
        try:
            update = self._subscriber.fetch(
                _WAIT_SECONDS, sequence=sequence, complete=complete or self._dense
            )
            changes = list(update.changes()) if update and not update.is_complete else []
            if not all(map(_suits_the_sparse_loader, changes)):
                update, changes = self._subscriber.fetch(sequence=sequence, complete=True), []
            future.set_result((update, changes))
        except Exception as error:
            future.set_exception(error)

    def _patch(self, model: torch.nn.Module, device: torch.device, changes: list[Change]) -> None:
        def patch(change: Change) -> Any:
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
                load_checkpoint_weight_patches(model, patches, validate_unique_indices=False)
        except NotImplementedError:
            self._dense = True  # This model's loader does more than copy.
            raise
        weight_utils.finalize_model_weights(model)


def _suits_the_sparse_loader(change: Change) -> bool:
    """It marks what has not changed with NaN."""
    values = change.values
    return change.positions is None or (
        values.is_floating_point() and not values.float().isnan().any()
    )
