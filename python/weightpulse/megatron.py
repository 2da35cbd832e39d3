"""Megatron Core: a rank's own shards, under the names of the Hugging Face checkpoint.

Run with megatron-core 0.16.1 and megatron-bridge 0.3.1.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch

from weightpulse._errors import InvalidArgument, UnsupportedFormat
from weightpulse._hooks import megatron as _checked  # noqa: F401
from weightpulse._publish.plan import Declared
from weightpulse.torch import Shard

try:
    from megatron.bridge.models.conversion.model_bridge import MegatronModelBridge
    from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
    from megatron.core.utils import unwrap_model
except ImportError as error:
    raise ImportError(f"weightpulse.megatron needs Megatron Core and Bridge: {error}") from error

__all__ = ["shards"]

_AS_THEY_ARE = {
    "AutoMapping",
    "ColumnParallelMapping",
    "DirectMapping",
    "ReplicatedMapping",
    "RowParallelMapping",
}


def shards(model: Any, bridge: Any) -> dict[str, list[Shard]]:
    """Return views of this rank's weights, for ShardedPublisher. Every rank calls it at each step.

    Args:
        model: The model, or the list of its chunks, as the optimizer has them. A gather that is
            still pending from the last step is made first.
        bridge: The AutoBridge of the Hugging Face checkpoint, which gives the names.
    """
    _check_hooks(bridge)
    wrapped = model if isinstance(model, list) else [model]
    for chunk in wrapped:
        _finish_gather(chunk)
    chunks = unwrap_model(wrapped)
    tasks = {
        (task.vp_stage, task.param_name): task
        for task in bridge.get_conversion_tasks(chunks)
        if task and task.param_weight is not None
    }
    result: dict[str, list[Shard]] = {}
    wide = set()
    for stage, chunk in enumerate(chunks):
        state = {_address(each.data): each for each in _leaves(chunk.sharded_state_dict())}
        for name in _saved_names(chunk):
            is_tied = name.endswith("output_layer.weight") and (
                chunk.share_embeddings_and_output_weights
            )
            if (stage, name) not in tasks and not is_tied:
                raise InvalidArgument(f'Megatron Bridge has no checkpoint name for "{name}"')
        for task in (task for (number, _), task in tasks.items() if number == stage):
            sharded = state[_address(task.param_weight)]
            pieces = sharded.build() if isinstance(sharded, ShardedTensorFactory) else sharded
            for piece in _leaves(pieces):
                for name, shard in _renamed(task, piece, chunk.config, bridge.hf_pretrained.config):
                    result.setdefault(name, []).append(shard)
                    if _stays_wide(task.param_weight, chunk.config):
                        wide.add(name)
    return Declared(result, wide)


def _finish_gather(chunk: Any) -> None:
    """With overlap, a step updates only this rank's slice, and the next forward pass gathers."""
    config = getattr(chunk, "ddp_config", None)
    if config is None:
        # Only the distributed optimizer moves the parameters into one buffer.
        if any(
            hasattr(each, "main_grad") and each.untyped_storage().nbytes() > each.nbytes
            for each in chunk.parameters()
        ):
            raise InvalidArgument(
                "this model has a distributed optimizer, so part of it may be a step old; "
                "pass it with its DistributedDataParallel wrapper"
            )
    elif config.use_megatron_fsdp or config.fp8_param_gather:
        raise UnsupportedFormat(
            "Megatron's FSDP and its FP8 parameters hold no plain shards; "
            "publish bridge.export_hf_weights(model) instead"
        )
    elif config.use_distributed_optimizer and config.overlap_param_gather:
        chunk.start_param_sync(force_sync=True)


def _saved_names(chunk: Any) -> Iterator[str]:
    """The parameters, and the buffers that training changes, such as a router's bias."""
    yield from dict(chunk.named_parameters())
    yield from dict(chunk.named_buffers()).keys() & chunk.state_dict().keys()


def _stays_wide(tensor: Any, config: Any) -> bool:
    """Megatron narrows only parameters, and leaves in float32 those that need it."""
    is_narrowed = config.params_dtype == torch.float32 and isinstance(tensor, torch.nn.Parameter)
    return tensor.dtype == torch.float32 and not is_narrowed


def _check_hooks(bridge: Any) -> None:
    if not hasattr(bridge, "get_conversion_tasks"):
        raise UnsupportedFormat(
            f"a {type(bridge).__name__} has no get_conversion_tasks; pass Megatron's AutoBridge"
        )
    kind, hook = type(bridge._model_bridge), "maybe_modify_converted_hf_weight"
    if getattr(kind, hook, None) is not getattr(MegatronModelBridge, hook, None):
        raise UnsupportedFormat(
            f"{kind.__name__} changes tensors as it exports them; "
            "publish bridge.export_hf_weights(model) instead"
        )


def _address(tensor: Any) -> object:
    return (tensor.data_ptr(), tensor.shape) if hasattr(tensor, "data_ptr") else None


def _leaves(state: Any) -> Iterator[Any]:
    if not isinstance(state, (dict, list)):
        yield state
        return
    for each in state.values() if isinstance(state, dict) else state:
        yield from _leaves(each)


def _stretches(task: Any, rows: int, config: Any, saved: Any) -> list[tuple[str, int]]:
    """Split Megatron's rows into stretches, and return each one's checkpoint name and length."""
    mapping, kind = task.mapping, type(task.mapping).__name__
    if kind in _AS_THEY_ARE and not getattr(mapping, "permute_dims", None):
        # Megatron pads the vocabulary, so that it divides among the ranks.
        is_padded = task.param_name.endswith(("word_embeddings.weight", "output_layer.weight"))
        return [(mapping.hf_param, min(rows, saved.vocab_size) if is_padded else rows)]
    if kind == "GatedMLPMapping":
        return [(mapping.hf_param[part], rows // 2) for part in ("gate", "up")]
    if kind == "QKVMapping" and not getattr(config, "attention_output_gate", False):
        groups, head = config.num_query_groups, config.kv_channels
        sizes = {"q": rows // groups - 2 * head, "k": head, "v": head}
        return [(mapping.hf_param[part], n) for _ in range(groups) for part, n in sizes.items()]
    raise UnsupportedFormat(
        f'"{task.param_name}" is exported by a {kind}, which weightpulse cannot follow; '
        "publish bridge.export_hf_weights(model) instead"
    )


def _renamed(task: Any, piece: Any, config: Any, saved: Any) -> Iterator[tuple[str, Shard]]:
    # Axes that count the layers and the experts come first.
    lead = piece.prepend_axis_num
    (rows, *others), (top, *rest) = piece.global_shape[lead:], piece.global_offset[lead:]
    stretches = _stretches(task, rows, config, saved)
    if ".local_experts." in task.param_name:
        expert = f".experts.{piece.global_offset[lead - 1]}."
        stretches = [(re.sub(r"\.experts\.\d+\.", expert, name), n) for name, n in stretches]
    done, start = dict.fromkeys(dict(stretches), 0), 0
    for name, length in stretches:
        first, end = max(top, start), min(top + len(piece.data), start + length)
        if first < end:
            shape = (sum(n for each, n in stretches if each == name), *others)
            offset = (done[name] + first - start, *rest)
            yield name, Shard(piece.data[first - top : end - top], shape, offset)
        done[name], start = done[name] + length, start + length
