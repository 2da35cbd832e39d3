"""The arithmetic of one format, which is that of compressed-tensors."""

from fractions import Fraction

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

from weightpulse._tracing.views import Tensors

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Scheme:
    """Codes any run of whole bands of a matrix, given the bounds of its blocks.

    A block is the elements that share a scale. A band is the fewest rows that can be coded without
    the others: a row of blocks, or more where zero points are packed across rows.
    """

    def __init__(self, name: str, scheme: QuantizationScheme) -> None:
        self.name, self._scheme, self._weights = name, scheme, scheme.weights
        self.group_size = self._weights.group_size if self._weights.strategy == "group" else None
        block = self._weights.block_structure or (1, self.group_size)
        self._height: int = block[0]
        self._width: int | None = block[1]  # None for a whole row.
        self.is_symmetric: bool = self._weights.symmetric
        self._packs_zeros = scheme.format == "pack-quantized" and not self.is_symmetric
        self.band: int = 32 if self._packs_zeros else self._height
        self._compressor = BaseCompressor.get_value_from_registry(scheme.format)

    def bounds(self, rows: torch.Tensor) -> torch.Tensor:
        """For each block, how far it reaches below zero and above. Rows of zeros add nothing."""
        height, width = self._height, self._width or rows.shape[1]
        padding = (0, -rows.shape[1] % width, 0, -len(rows) % height)
        padded = torch.nn.functional.pad(rows, padding) if any(padding) else rows
        blocks: torch.Tensor = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        if self.is_symmetric:
            return blocks.abs().amax(1).amax(2).expand(2, -1, -1).float().contiguous()
        return torch.stack([-blocks.amin((1, 3)), blocks.amax((1, 3))]).float()

    def encode(
        self, rows: torch.Tensor, bounds: torch.Tensor, scale_dtype: torch.dtype | None
    ) -> Tensors:
        """Quantise `rows`, and return the tensors by the last part of their names.

        `scale_dtype` is the dtype of the scales in the rollout checkpoint, if there is one.
        """
        below, above = bounds.to(scale_dtype if scale_dtype in FLOATS else rows.dtype)
        scale, zero = calculate_qparams(-below, above, self._weights)
        given = {"weight": rows, "weight_scale": scale, "weight_zero_point": zero}
        return dict(self._compressor.compress(given, self._scheme))

    def rows_for_each(self, part: str) -> Fraction:
        """How many rows the quantised tensor `part` has for each row of the matrix."""
        if part == "weight_zero_point" and self._packs_zeros:
            return Fraction(self._weights.num_bits, 32)
        return Fraction(1, 1 if part in ("weight", "weight_packed") else self._height)


class BlockFp8(Scheme):
    """DeepSeek's format, whose scales are worked out in float32 and have another name."""

    def __init__(self, block: list[int], *, by_powers_of_two: bool) -> None:
        weights = {"type": "float", "strategy": "block", "block_structure": block}
        fields = {"targets": [], "weights": weights, "format": "float-quantized"}
        super().__init__("block FP8", QuantizationScheme.model_validate(fields))
        self._by_powers_of_two = by_powers_of_two

    def encode(
        self, rows: torch.Tensor, bounds: torch.Tensor, scale_dtype: torch.dtype | None
    ) -> Tensors:
        scale, _ = calculate_qparams(-bounds[0], bounds[1], self._weights)
        scale_dtype = scale_dtype or torch.float32
        if self._by_powers_of_two or scale_dtype not in FLOATS:
            # Rounds up. A logarithm would round down what lies just above a power.
            exponent = ((scale.view(torch.int32) + 0x7FFFFF) >> 23).clamp(min=1)
            scale = (exponent << 23).view(torch.float32)
        if scale_dtype in FLOATS:
            stored = scale.clamp(min=torch.finfo(scale_dtype).tiny).to(scale_dtype)
            scale = stored.float()
        else:
            stored = exponent.to(torch.uint8).view(scale_dtype)
        made = self._compressor.compress({"weight": rows, "weight_scale": scale}, self._scheme)
        return {"weight": made["weight"], "weight_scale_inv": stored}
