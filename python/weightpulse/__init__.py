"""Keep inference workers bit-identical to their trainer by sending only what changed.

Weights are mappings of name to torch or NumPy tensor. This package imports neither.
"""

import importlib
from types import ModuleType

from weightpulse import _core
from weightpulse._api.engine import EngineSubscriber, EngineUpdate, Proof, TensorChanges
from weightpulse._api.fleet import WorkerStatus, forget
from weightpulse._api.folder import follow, sync
from weightpulse._api.patch import Patch, Update, anchor, apply, diff, digest, prepare
from weightpulse._api.profile import Profile, Profiler, profile
from weightpulse._api.publisher import Published, Publisher, publish
from weightpulse._api.server import Server
from weightpulse._api.store import Check, Store, doctor, open_store
from weightpulse._api.stream import (
    Link,
    Pruned,
    Retention,
    StreamInfo,
    TensorInfo,
    Version,
    copy,
    copy_forever,
    inspect,
    keygen,
    merge,
    merge_forever,
    prune,
    tag,
    untag,
    verify,
)
from weightpulse._api.subscriber import StreamUpdate, Subscriber, Synced
from weightpulse._errors import (
    BaseMismatch,
    Cancelled,
    Conflict,
    CorruptData,
    Error,
    InvalidArgument,
    IoError,
    NotFound,
    SchemaMismatch,
    StoreError,
    TrustError,
    UnsupportedFormat,
)

__version__: str = _core.version()

__all__ = [
    "BaseMismatch",
    "Cancelled",
    "Check",
    "Conflict",
    "CorruptData",
    "EngineSubscriber",
    "EngineUpdate",
    "Error",
    "InvalidArgument",
    "IoError",
    "Link",
    "NotFound",
    "Patch",
    "Profile",
    "Profiler",
    "Proof",
    "Pruned",
    "Published",
    "Publisher",
    "Retention",
    "SchemaMismatch",
    "Server",
    "Store",
    "StoreError",
    "StreamInfo",
    "StreamUpdate",
    "Subscriber",
    "Synced",
    "TensorChanges",
    "TensorInfo",
    "TrustError",
    "UnsupportedFormat",
    "Update",
    "Version",
    "WorkerStatus",
    "anchor",
    "apply",
    "copy",
    "copy_forever",
    "diff",
    "digest",
    "doctor",
    "follow",
    "forget",
    "inspect",
    "keygen",
    "merge",
    "merge_forever",
    "open_store",
    "prepare",
    "profile",
    "prune",
    "publish",
    "simd_target",
    "sync",
    "tag",
    "untag",
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    """Import an adapter, and so its framework, only when it is named."""
    adapters = "fsspec keras megatron rllib sglang slime torch transformers trl verl vllm"
    if name in adapters.split():
        return importlib.import_module(f"weightpulse.{name}")
    raise AttributeError(f"module 'weightpulse' has no attribute {name!r}")


def simd_target() -> str:
    """Name the instruction set that the kernels use. WEIGHTPULSE_SIMD picks another."""
    return _core.simd_target()
