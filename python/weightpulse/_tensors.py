"""Describes torch and NumPy tensors to the core as plain memory, importing neither library."""

import sys
from collections.abc import Mapping
from typing import Any

from weightpulse._errors import InvalidArgument

Weights = Mapping[str, Any]
Description = tuple[str, str, tuple[int, ...], int, int]


class Borrowed:
    """The memory of some weights, kept alive for as long as this object is.

    A source that is not plain row-major memory is copied. A target never is: it is refused.
    """

    def __init__(self, weights: Weights, *, writable: bool) -> None:
        if not isinstance(weights, Mapping):
            hint = "; pass model.state_dict()" if hasattr(weights, "state_dict") else ""
            kind = type(weights).__name__
            raise InvalidArgument(f"weights must map names to tensors, but this is a {kind}{hint}")
        self._writable = writable
        self._owners: list[Any] = []
        self._copies: dict[object, Any] = {}
        self._movable: list[tuple[str, Any, int]] = []
        self.tensors = [self._describe(name, tensor) for name, tensor in weights.items()]

    def check_in_place(self) -> None:
        """Refuse to go on if torch has since given a target other memory, or freed it."""
        for name, tensor, address in self._movable:
            if tensor.data_ptr() != address or tensor.untyped_storage().nbytes() == 0:
                raise InvalidArgument(
                    f'tensor "{name}" has moved in memory; attach the weights again'
                )

    def _describe(self, name: object, tensor: Any) -> Description:
        if not isinstance(name, str):
            raise InvalidArgument(f"tensor names must be strings, but one is {name!r}")
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        try:
            name.encode()
            if torch and isinstance(tensor, torch.Tensor):
                return self._describe_torch(name, tensor, torch)
            if numpy and isinstance(tensor, (numpy.ndarray, numpy.generic)):
                return self._describe_numpy(name, tensor, numpy)
            raise InvalidArgument(f"is a {type(tensor).__name__}, not a torch or NumPy tensor")
        except UnicodeEncodeError:
            raise InvalidArgument(f"the tensor name {name!r} is not valid Unicode") from None
        except InvalidArgument as error:
            raise InvalidArgument(f'tensor "{name}" {error}') from None

    def _describe_torch(self, name: str, given: Any, torch: Any) -> Description:
        if given.layout != torch.strided or given.is_quantized or given.is_nested or given.is_meta:
            raise InvalidArgument("is sparse, quantized, nested or on the meta device")
        tensor = given.detach()
        if tensor.numel() and (tensor.data_ptr() == 0 or tensor.untyped_storage().nbytes() == 0):
            raise InvalidArgument("has no memory of its own; for a DTensor, pass its full_tensor()")
        if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
            if self._writable:
                why = "is not contiguous" if tensor.is_cpu else f"is on {tensor.device}"
                raise InvalidArgument(f"{why}, so it cannot be written in place")
            # Tied tensors share one copy, and so stay tied.
            view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            key = (view, tensor.is_conj(), tensor.is_neg())
            self._owners.append(tensor)
            if key not in self._copies:
                self._copies[key] = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            tensor = self._copies[key]
        elif self._writable and tensor.numel():
            self._movable.append((name, given, tensor.data_ptr()))
        self._owners.append(tensor)
        dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
        if dtype == "float4_e2m1fn_x2":
            # torch counts packed pairs, and safetensors single values.
            shape = (*shape[:-1], 2 * shape[-1]) if shape else (2,)
        return name, dtype, shape, tensor.data_ptr(), tensor.nbytes

    def _describe_numpy(self, name: str, array: Any, numpy: Any) -> Description:
        flags = array.flags
        if not (isinstance(array, numpy.ndarray) and flags.c_contiguous and array.dtype.isnative):
            if self._writable:
                raise InvalidArgument(
                    "is not a contiguous little-endian array, so it cannot be written in place"
                )
            array = numpy.array(array, order="C")
            if not array.dtype.isnative:
                array = array.byteswap().view(array.dtype.newbyteorder())
        elif self._writable and not flags.writeable:
            raise InvalidArgument("is read-only")
        self._owners.append(array)
        return name, array.dtype.name, array.shape, array.ctypes.data, array.nbytes


def dtype_name(dtype: object) -> str:
    """Spell a torch dtype, a NumPy dtype or a NumPy scalar type as the core does."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
