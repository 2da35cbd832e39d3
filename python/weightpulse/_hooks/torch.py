"""The private names of PyTorch."""

from weightpulse._hooks.check import require

NEEDED = {
    "torch": ["_C"],
    "torch:_C": ["_swap_tensor_impl"],
    "torch:Tensor": ["_version"],
    "torch:UntypedStorage": ["_cdata"],
    "torch.nn:Module": ["_buffers", "_modules", "_parameters"],
    "torch:ops.aten": ["_to_copy", "_unsafe_view"],
    "torch:ops.aten.copy_.default": ["_schema"],
    "torch.utils._python_dispatch": ["TorchDispatchMode"],
    "torch.utils._pytree": ["tree_leaves", "tree_map_only"],
}
OPTIONAL = [
    "__create_chunk_list__",
    "_checkpoint_wrapped_module",
    "_fields",
    "_fsdp_wrapped_module",
    "_hooks",
    "_metadata",
    "_orig_mod",
]

require(NEEDED)
