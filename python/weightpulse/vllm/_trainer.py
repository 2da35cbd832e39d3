"""The trainer's side of the backend "weightpulse". Run with vLLM 0.35.0."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from weightpulse._api.patch import StrPath
from weightpulse._api.publisher import Published
from weightpulse._errors import InvalidArgument
from weightpulse._hooks import vllm as _checked  # noqa: F401
from weightpulse._publish.plan import Gathered
from weightpulse._servers.client import Client, stated_settings
from weightpulse.torch import Shard, ShardedPublisher
from weightpulse.torch._group import Group

try:
    from vllm.distributed.weight_transfer import base
    from vllm.distributed.weight_transfer.base import TrainerWeightTransferEngine
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
except ImportError as error:
    raise ImportError(f"this needs vLLM's trainer-side weight transfer: {error}") from error


@dataclasses.dataclass
class TrainerInitInfo(base.TrainerInitInfo):  # type: ignore[misc]
    """Makes vLLM's WeightTransferTrainerFactory choose weightpulse.

    Attributes:
        url: The stream.
        options: Keywords for ShardedPublisher. The codec is "absolute" unless `worker` has a
            "host_copy".
        worker: Keywords for Client, such as "api_key".
    """

    backend: ClassVar[str] = "weightpulse"
    url: StrPath
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    worker: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class TrainerEngine(TrainerWeightTransferEngine):  # type: ignore[misc]
    init_info_cls = TrainerInitInfo

    def __init__(self, info: TrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._group = Group(info.options.get("group"))
        self._server: Client | None = None

        def check() -> None:
            if not hasattr(source, "implements_iter_local"):
                raise InvalidArgument("weightpulse needs a WeightSource, as in vLLM 0.35")
            if info.rank != self._group.rank:
                raise InvalidArgument(
                    f"rank {info.rank} is rank {self._group.rank} of torch.distributed; "
                    'pass the ranks\' own process group as options={"group": ...}'
                )
            worker = {"url": info.url, **info.worker}
            if address := getattr(client, "base_url", None):
                self._server = Client(address, **worker)
            else:
                self._settings = stated_settings(worker.pop("url"), worker)

        self._group.together(check)
        codec = "relative" if info.worker.get("host_copy") else "absolute"
        options: Any = {"codec": codec, **info.options}
        self._publisher = ShardedPublisher(info.url, **options)
        self.published: Published | None = None

    @classmethod
    def trainer_init(cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None) -> Any:
        return cls(init_info, client, source)

    def send_weights(self, step: int | None = None) -> None:
        """`step` labels the version. By default it counts on from the stream's last."""
        if step is None:
            newest = self._publisher.flush()
            step = newest.step + 1 if newest else 0
        pairs = self._pairs()
        if isinstance(self.source, base.ModuleSource):
            pairs = Gathered(pairs, self.source._module)
        published = self.published = self._publisher.publish(pairs, step)
        self._publisher.flush()
        self._group.together(lambda: self._update(published) if self.is_sender else None)

    def shutdown(self) -> None:
        self._publisher.close()

    def _update(self, published: Published) -> None:
        if self._server:
            self._server.update(published.sequence, digest=published.digest)
            return
        # Ray actors have no HTTP server, so the same call travels by vLLM's own method.
        call = {"sequence": published.sequence, "digest": published.digest}
        self.client.update_weights({**call, "settings": self._settings})

    def _pairs(self) -> Iterator[tuple[str, Any]]:
        if not self.source.implements_iter_local():
            yield from self.source.iter_full()
            return
        metadata = {meta.name: meta for meta in self.source.metadata}
        for name, tensor in self.source.iter_local():
            meta = metadata[name]
            offset = _offset_of(meta, self.rank) if meta.placements else None
            yield name, Shard(tensor, meta.shape, offset) if offset else tensor


def _offset_of(meta: Any, rank: int) -> list[int]:
    """Each axis of the mesh cuts as torch.chunk does, the outer one first."""
    offset, size = [0] * len(meta.shape), list(meta.shape)
    place, inner = meta.owners.index(rank), len(meta.owners)
    for ranks, placement in zip(meta.mesh_shape, meta.placements, strict=True):
        inner //= ranks
        if isinstance(placement, base.Shard):
            axis, chunk = placement.dim, -(-size[placement.dim] // ranks)
            start = min(size[axis], place // inner % ranks * chunk)
            offset[axis], size[axis] = offset[axis] + start, min(chunk, size[axis] - start)
    return offset


WeightTransferTrainerFactory.register_engine("weightpulse", TrainerEngine)
