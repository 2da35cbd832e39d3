"""Keep inference workers bit-identical to their trainer by sending only what changed.

Weights are mappings of name to torch or NumPy tensor. This package imports neither.
"""

import importlib
from types import ModuleType

from weightpulse import _core
from weightpulse._engine import EngineSubscriber, EngineUpdate, TensorChanges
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
from weightpulse._folder import follow, sync
from weightpulse._patch import Patch, Update, anchor, apply, diff, digest, prepare
from weightpulse._profile import Profile, Profiler, profile
from weightpulse._publisher import Published, Publisher, publish
from weightpulse._server import Server
from weightpulse._store import Check, Store, doctor, open_store
from weightpulse._stream import (
    Link,
    Pruned,
    Retention,
    StreamInfo,
    TensorInfo,
    Version,
    inspect,
    keygen,
    merge,
    merge_forever,
    prune,
    verify,
)
from weightpulse._subscriber import StreamUpdate, Subscriber, Synced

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
    "anchor",
    "apply",
    "diff",
    "digest",
    "doctor",
    "follow",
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
    "verify",
]


def __getattr__(name: str) -> ModuleType:
    """Import an adapter, and so its framework, only when it is named."""
    if name in {"fsspec", "keras", "rllib", "torch", "transformers", "trl", "vllm"}:
        return importlib.import_module(f"weightpulse.{name}")
    raise AttributeError(f"module 'weightpulse' has no attribute {name!r}")


def simd_target() -> str:
    """Name the instruction set that the kernels use. WEIGHTPULSE_SIMD picks another."""
    return _core.simd_target()
