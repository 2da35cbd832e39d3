"""Describes torch and NumPy tensors to the core as plain memory, importing neither library."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from weightpulse import _core
from weightpulse._errors import InvalidArgument
from weightpulse._tensors.placements import Placed, PlacementSpec, Shape, Shard
from weightpulse._tensors.places import Addresses

if TYPE_CHECKING:
    from weightpulse._devices.handles import Devices

Weights = Mapping[str, Any]
Model = Weights | Any  # A torch.nn.Module too.
Transform = Callable[[str, Any], Mapping[str, Any]]

DTENSOR_ADVICE = "is a DTensor, with no memory of its own; use weightpulse.torch.ShardedPublisher"
ZERO3_ADVICE = (
    ", as DeepSpeed ZeRO-3 leaves of a partitioned parameter; give the module to ShardedPublisher"
)


class TensorSpec(NamedTuple):
    """The fields of the core's Tensor. Its memory is an address and a size, or else placements."""

    name: str
    dtype: str
    shape: Shape
    memory: int | list[PlacementSpec]
    size: int = 0
    device: _core.Device | None = None


class Borrowed:
    """The memory of some weights, kept alive for as long as this object is.

    A tensor that is not plain row-major memory is copied on its own device, or is refused if it
    must be `writable`.
    """

    def __init__(self, weights: Weights, *, writable: bool) -> None:
        check_mapping(weights)
        self._writable = writable
        self._owners: list[Any] = []
        self._copies: dict[object, Any] = {}
        self._devices: Devices | None = None
        self.tensors = [self._describe(name, tensor) for name, tensor in weights.items()]
        watched = {n: t for n, t in weights.items() if writable and not isinstance(t, Placed)}
        self.addresses = Addresses(watched)
        self.join_streams()

    def let_go(self) -> bool:
        """Drop the references to the weights, which the caller must then keep alive.

        Returns False, and drops nothing, if `tensors` also needs memory that this object holds.
        """
        if self._copies or (self._devices and self._devices.holds_memory):
            return False
        self._owners = []
        return True

    def join_streams(self) -> None:
        """Wait for the devices' current streams. Call this before each later use of `tensors`."""
        if self._devices:
            self._devices.join_streams()

    def _describe(self, name: object, tensor: Any) -> TensorSpec:
        if not isinstance(name, str):
            raise InvalidArgument(f"tensor names must be strings, but one is {name!r}")
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        try:
            name.encode()
            if torch and isinstance(tensor, torch.Tensor):
                return self._describe_torch(name, tensor)
            if isinstance(tensor, Placed):
                return self._describe_placed(name, tensor)
            if numpy and isinstance(tensor, (numpy.ndarray, numpy.generic)):
                return self._describe_numpy(name, tensor, numpy)
            raise InvalidArgument(f"is a {type(tensor).__name__}, not a torch or NumPy tensor")
        except UnicodeEncodeError:
            raise InvalidArgument(f"the tensor name {name!r} is not valid Unicode") from None
        except InvalidArgument as error:
            raise InvalidArgument(f'tensor "{name}" {error}') from None

    def _describe_torch(self, name: str, given: Any) -> TensorSpec:
        tensor = self._contiguous(given)
        address, device = self._reach(tensor)
        dtype = dtype_name(tensor.dtype)
        return TensorSpec(name, dtype, stored_shape(tensor), address, tensor.nbytes, device)

    def _describe_placed(self, name: str, tensor: Placed) -> TensorSpec:
        boxes, device = [], None
        for box in tensor.boxes:
            view = box.tensor
            check_has_memory(view)
            if not view.numel():
                continue
            if len(box.shape) == 1 and not self._writable:
                view = self._contiguous(view).view(-1)
            address, device = self._reach(view)
            boxes.append(
                PlacementSpec(name, box.offset, view.shape, address, view.stride(), None, box.shape)
            )
        return TensorSpec(name, dtype_name(tensor.dtype), stored_shape(tensor), boxes, 0, device)

    def _contiguous(self, given: Any) -> Any:
        check_has_memory(given)
        tensor = given.detach()
        if not tensor.numel():
            return tensor.new_empty(tensor.shape, device="cpu")
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            if self._writable:
                raise InvalidArgument("is not contiguous, so it cannot be written in place")
            # Tied tensors share one copy, and so stay tied.
            key = tie_key(tensor)
            self._owners.append(tensor)
            if key not in self._copies:
                self._copies[key] = tensor.resolve_conj().resolve_neg().contiguous()
            tensor = self._copies[key]
        return tensor

    def _reach(self, tensor: Any) -> tuple[int, _core.Device | None]:
        self._owners.append(tensor)
        if not is_on_device(tensor):
            return tensor.data_ptr(), None
        from weightpulse._devices.handles import Devices

        self._devices = self._devices or Devices()
        return self._devices.reach(tensor)

    def _describe_numpy(self, name: str, array: Any, numpy: Any) -> TensorSpec:
        flags = array.flags
        if not (isinstance(array, numpy.ndarray) and flags.c_contiguous and array.dtype.isnative):
            if self._writable:
                raise InvalidArgument(
                    "is not a contiguous little-endian array, so it cannot be written in place"
                )
            array = numpy.array(array, order="C")
            if not array.dtype.isnative:
                array = array.byteswap().view(array.dtype.newbyteorder())
            self._copies[name] = array
        elif self._writable and not flags.writeable:
            raise InvalidArgument("is read-only")
        self._owners.append(array)
        return TensorSpec(name, array.dtype.name, array.shape, array.ctypes.data, array.nbytes)


def check_mapping(weights: object) -> None:
    if not isinstance(weights, Mapping):
        hint = "; pass model.state_dict()" if hasattr(weights, "state_dict") else ""
        kind = type(weights).__name__
        raise InvalidArgument(f"weights must map names to tensors, but this is a {kind}{hint}")


def is_torch(tensor: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def is_module(weights: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(weights, torch.nn.Module)


def is_distributed(tensor: object) -> bool:
    library = sys.modules.get("torch.distributed.tensor")
    return library is not None and isinstance(tensor, library.DTensor)


def _is_dense(tensor: Any) -> bool:
    strided = tensor.layout == sys.modules["torch"].strided
    return strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def has_memory(tensor: Any) -> bool:
    """Whether this is a torch tensor with elements of its own. A DTensor's address is 0."""
    if not is_torch(tensor):
        return False
    try:
        return bool(
            _is_dense(tensor)
            and (storage := tensor.untyped_storage()).device.type != "meta"
            and tensor.data_ptr()
            and storage.nbytes()
        )
    except (RuntimeError, ValueError):  # Raised by tensor subclasses that wrap other tensors.
        return False


def _why_no_memory(tensor: Any) -> str:
    torch = sys.modules["torch"]
    if is_distributed(tensor):
        return DTENSOR_ADVICE
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"is a {type(tensor).__name__}, a tensor subclass with no plain memory of its own"
    if tensor.is_meta:
        return "is on the meta device, so it has no values; it was never loaded, or is offloaded"
    if _is_dense(tensor):
        return "has no memory of its own, since its storage was freed"
    return (
        "is nested" if tensor.is_nested else "is quantized" if tensor.is_quantized else "is sparse"
    )


def check_has_memory(tensor: Any) -> None:
    if sys.modules["torch"].nn.parameter.is_lazy(tensor):
        raise InvalidArgument("is not initialised yet; run the lazy module once")
    if hasattr(tensor, "ds_id") and not tensor.numel():
        raise InvalidArgument(f"is an empty placeholder{ZERO3_ADVICE}")
    if not _is_dense(tensor) or (tensor.numel() and not has_memory(tensor)):
        raise InvalidArgument(_why_no_memory(tensor))
    if tensor.numel():
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        end = (tensor.storage_offset() + last + 1) * tensor.element_size()
        if end > tensor.untyped_storage().nbytes():
            raise InvalidArgument("is larger than its storage, which has been shrunk")


def is_on_device(tensor: Any) -> bool:
    """Whether the host cannot address this torch tensor's memory."""
    return not tensor.is_cpu and has_memory(tensor)


def where_it_lies(tensor: Any) -> Any:
    """Return a strided tensor on a device as a Placed, so that it needs no contiguous copy."""
    if not (is_torch(tensor) and is_on_device(tensor)) or tensor.is_contiguous():
        return tensor
    if tensor.is_conj() or tensor.is_neg():
        return tensor
    whole = Shard(tensor.detach(), tensor.shape, (0,) * tensor.ndim)
    return Placed(tuple(tensor.shape), tensor.dtype, [whole])


def tie_key(tensor: Any) -> object:
    """Return a key that is equal for tensors that view the same memory in the same way."""
    if has_memory(tensor):
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        return view, tensor.is_conj(), tensor.is_neg()
    if not is_torch(tensor) and hasattr(tensor, "ctypes"):
        return tensor.ctypes.data, tensor.dtype, tensor.shape, tensor.strides
    return id(tensor)


def tied_groups(weights: Weights) -> list[Weights]:
    groups: dict[object, dict[str, Any]] = {}
    for name, tensor in weights.items():
        groups.setdefault(tie_key(tensor), {})[name] = tensor
    return list(groups.values())


def stored_shape(tensor: Any) -> tuple[int, ...]:
    """The shape in safetensors, which counts single 4-bit values where torch counts pairs."""
    shape = tuple(tensor.shape)
    if dtype_name(tensor.dtype) == "float4_e2m1fn_x2":
        return (*shape[:-1], 2 * shape[-1]) if shape else (2,)
    return shape


def transformed(weights: Weights, transform: Transform | None) -> Weights:
    check_mapping(weights)
    if transform is None:
        return weights
    result: dict[str, Any] = {}
    for name, tensor in weights.items():
        made = transform(name, tensor)
        if not isinstance(made, Mapping):
            raise InvalidArgument(
                f'transform must map names to tensors, but "{name}" gave a {type(made).__name__}'
            )
        if twice := made.keys() & result.keys():
            raise InvalidArgument(f'transform gives the name "{min(twice)}" twice')
        result.update(made)
    return result


def dtype_name(dtype: object) -> str:
    """Spell a torch dtype, a NumPy dtype or a NumPy scalar type as the core does."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
