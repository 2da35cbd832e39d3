"""Quantises the rows of a matrix that one rank holds, which may be all of them."""

import array
import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from weightpulse._errors import InvalidArgument
from weightpulse._quantize.scheme import FLOATS, Scheme
from weightpulse._tensors.placements import Placed

# The work takes several float32 copies, which on a CPU should stay in its cache.
_ELEMENTS_AT_ONCE_ON_HOST = 1 << 18
_ELEMENTS_AT_ONCE_ON_DEVICE = 1 << 24


def local_part(tensor: Any) -> Any:
    return tensor.boxes[0].tensor if isinstance(tensor, Placed) else tensor


class Rows:
    """`tensor` is a plain matrix, or one rank's run of its elements.

    If a band straddles ranks, those ranks exchange only the bounds of its blocks.
    """

    def __init__(self, name: str, tensor: Any, scheme: Scheme, dtype: torch.dtype) -> None:
        self.name, self._scheme, self._dtype = name, scheme, dtype
        self._height, width = self._shape = tuple(tensor.shape)
        local = local_part(tensor).detach()
        self._is_plain = not isinstance(tensor, Placed)
        start = 0 if self._is_plain else tensor.boxes[0].offset[0]
        if start % width or local.numel() % width:
            raise InvalidArgument(f'tensor "{name}" is sharded within a row, so it has no scales')
        if width % (scheme.group_size or 1):
            raise InvalidArgument(
                f'tensor "{name}" has {width} columns, which groups of {scheme.group_size} do not '
                "divide; choose another group_size, or ignore the layer"
            )
        self._local = local.reshape(-1, width)
        self._first = start // width
        self._end = self._first + len(self._local)
        edges = [(self._first, self._first), (self._end, self._end - 1)]
        self._shared_bands = {
            row - row % scheme.band
            for edge, row in edges
            if edge % scheme.band and edge != self._height and len(self._local)
        }

    @property
    def straddles(self) -> bool:
        return bool(self._shared_bands)

    def copy(self) -> None:
        """Stop depending on the caller's memory."""
        self._local = self._local.to(self._dtype, copy=True)

    def shared_bounds(self) -> dict[str, str]:
        """Return, as text, this rank's bounds for each band that it shares with other ranks."""
        bounds = {
            f"{top} {self.name}": self._scheme.bounds(self._padded(top, top + self._scheme.band))
            for top in self._shared_bands
        }
        return {
            k: array.array("f", b.flatten().tolist()).tobytes().hex() for k, b in bounds.items()
        }

    def encode(
        self, scale_dtype: torch.dtype | None, shared: Iterable[dict[str, str]] = ()
    ) -> dict[str, Any]:
        """Return this rank's share of each tensor. `shared` is every rank's `shared_bounds`."""
        if not len(self._local):
            return {}
        pieces = collections.defaultdict(list)
        is_finite = []
        for top, bottom in self._runs():
            rows = self._padded(top, bottom)
            bounds = self._scheme.bounds(rows)
            for text in filter(None, (each.get(f"{top} {self.name}") for each in shared)):
                theirs = torch.frombuffer(bytearray.fromhex(text), dtype=torch.float32)
                bounds = bounds.maximum(theirs.view(bounds.shape).to(bounds.device))
            is_finite.append(bounds.isfinite().all())
            for part, piece in self._scheme.encode(rows, bounds, scale_dtype).items():
                pieces[part].append(piece)
                if part.startswith("weight_scale") and piece.dtype in FLOATS:
                    is_finite.append(piece.isfinite().all())
        if not torch.stack(is_finite).all():
            raise InvalidArgument(
                f'tensor "{self.name}" has a NaN, an infinity or a range that no scale can cover'
            )
        shares = {part: self._share(part, each) for part, each in pieces.items()}
        stem = self.name.removesuffix("weight")
        return {stem + part: share for part, share in shares.items() if share is not None}

    def _runs(self) -> Iterator[tuple[int, int]]:
        """Yield ranges of rows, each of a few whole bands. A shared band is a range of its own."""
        band = self._scheme.band
        most = _ELEMENTS_AT_ONCE_ON_HOST if self._local.is_cpu else _ELEMENTS_AT_ONCE_ON_DEVICE
        step = band * max(1, most // self._shape[1] // band)
        top, end = self._first - self._first % band, self._end + -self._end % band
        cuts = {*range(top, end, step), end, *self._shared_bands}
        cuts = cuts.union(each + band for each in self._shared_bands)
        return zip(sorted(cuts), sorted(cuts)[1:], strict=False)

    def _padded(self, top: int, bottom: int) -> torch.Tensor:
        """Return the matrix's rows from `top` to `bottom`, with zeros for other ranks' rows."""
        bottom = min(bottom, self._height)
        own = self._local[max(0, top - self._first) : bottom - self._first].to(self._dtype)
        padding = (0, 0, max(0, self._first - top), max(0, bottom - self._end))
        return torch.nn.functional.pad(own, padding) if any(padding) else own

    def _share(self, part: str, pieces: list[torch.Tensor]) -> Any:
        """Return this rank's share of the quantised tensor `part`, or None if it has none.

        A row of `part` that covers several rows of the matrix goes to the rank with the first.
        """
        if part == "weight_shape":
            return torch.tensor(self._shape, device="cpu") if self._first == 0 else None
        coded = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        if self._is_plain:
            return coded
        ratio, top = self._scheme.rows_for_each(part), self._first - self._first % self._scheme.band
        top, first, end, height = (
            math.ceil(row * ratio) for row in (top, self._first, self._end, self._height)
        )
        own, width = coded[first - top : end - top], coded.shape[1]
        return Placed.run(own, (height, width), first * width) if len(own) else None
