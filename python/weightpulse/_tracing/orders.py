"""Finds out where post-processing moves a tensor's elements, and follows boxes through the move.

Post-processing may be a kernel that no tracer sees. So it runs on tensors that are zero but for
markers along each axis, and the places of the markers give the strides.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from weightpulse._devices.bits import as_integers
from weightpulse._tensors.placements import Shape, row_major

# Calls its argument to fill each input, by number, then processes the inputs and gives the results.
Process = Callable[[Callable[[int, torch.Tensor], None]], Mapping[Any, torch.Tensor]]

_BASE = 64  # A marker's digits are 1 to 64, which is no NaN in any dtype.
_MAX_PIECES = 64
_MAX_CONSTANT_BYTES = 1 << 20


@dataclass(frozen=True)
class Box:
    """A box of a tensor that is reshaped to `whole`, and its elements' places in some memory."""

    whole: Shape
    offset: Shape
    shape: Shape
    start: int
    strides: Shape


@dataclass(frozen=True)
class Order:
    """Element i of an input goes to `start`, plus each digit of i times that digit's stride.

    Attributes:
        digits: The base and the stride of each digit, the least significant first.
    """

    start: int
    digits: tuple[tuple[int, int], ...]

    def follow(self, box: Box) -> list[Box] | None:
        """Return where a box in the input's memory lies afterwards, or None if it is scattered."""
        places = [math.prod(base for base, _ in self.digits[:k]) for k in range(len(self.digits))]
        first = [box.start // p % base for p, (base, _) in zip(places, self.digits, strict=True)]
        last = list(first)
        axes: list[tuple[int, int, int, int]] = []  # Whole size, offset, size and stride.
        for whole, offset, size, step in reversed(
            list(zip(box.whole, box.offset, box.shape, box.strides, strict=True))
        ):
            stride = 1
            while size > 1:
                k = max(k for k, place in enumerate(places) if place <= step)
                (base, stride), (units, rest) = self.digits[k], divmod(step, places[k])
                stride *= units
                taken = size if (size - 1) * units < base else base // units
                last[k] += (taken - 1) * units
                if rest or last[k] >= base:
                    return None
                if taken == size:
                    break
                if base % units or any(each % taken for each in (whole, offset, size)):
                    return None
                axes.insert(0, (taken, 0, taken, stride))
                whole, offset, size = whole // taken, offset // taken, size // taken
                step *= taken
            axes.insert(0, (whole, offset, size, stride if size > 1 else 1))
        start = self.start + sum(
            n * stride for n, (_, stride) in zip(first, self.digits, strict=True)
        )
        return _forward_boxes(axes, start)


def _forward_boxes(axes: list[tuple[int, int, int, int]], start: int) -> list[Box] | None:
    """A box has no negative stride, so an axis that runs backwards is cut into slices."""
    if math.prod(size for _, _, size, stride in axes if stride < 0) > _MAX_PIECES:
        return None
    return [
        Box(
            tuple(whole for whole, *_ in axes),
            tuple(axis[1] + i for axis, i in zip(axes, index, strict=True)),
            tuple(1 if stride < 0 else size for _, _, size, stride in axes),
            start + sum(axis[3] * i for axis, i in zip(axes, index, strict=True)),
            tuple(abs(stride) for *_, stride in axes),
        )
        for index in itertools.product(*(range(n if s < 0 else 1) for _, _, n, s in axes))
    ]


def find_orders(process: Process, shapes: Sequence[Shape]) -> dict[Any, tuple[int, Order]] | None:
    """Return the input and the order of each result that depends on the inputs.

    Returns None unless each such result is all of one input, with its elements only moved.
    """
    marked = [_marked_elements(shape) for shape in shapes]
    firsts = [0, *itertools.accumulate(map(len, marked))]
    places: dict[Any, torch.Tensor] = {}
    markers: dict[Any, torch.Tensor] = {}
    constants: dict[Any, torch.Tensor] = {}
    for power in itertools.takewhile(lambda n: n <= firsts[-1], (_BASE**k for k in range(9))):

        def mark(number: int, flat: torch.Tensor, power: int = power) -> None:
            digits = torch.arange(firsts[number], firsts[number + 1]) // power % _BASE + 1
            as_integers(flat).zero_()[marked[number]] = digits.to(as_integers(flat))

        for key, result in process(mark).items():
            if power == 1 and result.nbytes <= _MAX_CONSTANT_BYTES:
                constants[key] = result.clone()
            at, values = _nonzero(result, firsts[-1])
            if power == 1:
                places[key], markers[key] = at, values - 1
            elif key in places and torch.equal(places[key], at):
                markers[key] += (values - 1) * power
            else:
                places.pop(key, None)

    orders: dict[Any, tuple[int, Order]] = {}
    for key, at in places.items():
        ids, by_id = markers[key].sort()
        for number, shape in enumerate(shapes):
            if torch.equal(ids, torch.arange(firsts[number], firsts[number + 1])) and (
                order := _order_of(at[by_id].tolist(), shape)
            ):
                orders[key] = number, order
    if {number for number, _ in orders.values()} != set(range(len(shapes))):
        return None

    # Markers miss whatever depends on other elements or values, so all are tried once.
    results = process(_scramble)
    for key, result in results.items():
        if key in orders:
            is_right = _is_in_order(result, *orders[key], math.prod(shapes[orders[key][0]]))
        else:
            is_right = key in constants and torch.equal(*map(as_integers, (result, constants[key])))
        if not is_right:
            return None
    return orders if orders.keys() <= results.keys() else None


def _marked_elements(shape: Shape) -> torch.Tensor:
    """The first element, and then the others of each axis through it, the last axis first."""
    axes = zip(shape[::-1], row_major(shape)[::-1], strict=True)
    return torch.cat([torch.zeros(1).long(), *(torch.arange(1, n) * step for n, step in axes)])


def _nonzero(result: torch.Tensor, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The places and the bits of the elements that are not 0. Both are empty if they are many."""
    memory = _memory_of(result)
    at = memory.nonzero()[:, 0] if memory.count_nonzero() <= most else torch.zeros(0).long()
    return at.cpu(), memory[at].cpu().long()


def _memory_of(result: torch.Tensor) -> torch.Tensor:
    span = 1 + sum((n - 1) * step for n, step in zip(result.shape, result.stride(), strict=True))
    return as_integers(result).as_strided((span,), (1,))


def _order_of(places: list[int], shape: Shape) -> Order | None:
    """`places` has the place of each of `_marked_elements`."""
    digits: list[tuple[int, int]] = []
    done = 1
    for size in reversed(shape):
        steps = [0] + [each - places[0] for each in places[done : done + size - 1]]
        done += size - 1
        while len(steps) > 1:
            base = next((i for i, step in enumerate(steps) if step != i * steps[1]), len(steps))
            if len(steps) % base or any(
                step != steps[i % base] + steps[i - i % base] for i, step in enumerate(steps)
            ):
                return None
            if digits and math.prod(digits[-1]) == steps[1]:
                digits[-1] = digits[-1][0] * base, digits[-1][1]
            else:
                digits.append((base, steps[1]))
            steps = steps[::base]
    return Order(places[0], tuple(digits or [(1, 1)]))


def _scramble(number: int, flat: torch.Tensor) -> None:
    generator = torch.Generator(flat.device).manual_seed(number)
    flat.view(torch.uint8).random_(generator=generator)
    if flat.is_floating_point() and flat.element_size() > 1:
        flat.nan_to_num_()
    elif flat.is_floating_point():
        flat.view(torch.uint8).bitwise_and_(0xFB)  # This leaves no NaN and no infinity.


def _is_in_order(result: torch.Tensor, number: int, order: Order, count: int) -> bool:
    """Whether `result` is the scrambled input in that order, and else zeros."""
    given = result.new_empty(count)
    _scramble(number, given)
    given, memory = as_integers(given), _memory_of(result)
    boxes = order.follow(Box((count,), (0,), (count,), 0, (1,)))
    if not boxes or memory.count_nonzero() != given.count_nonzero():
        return False
    for box in boxes:
        part = tuple(slice(a, a + n) for a, n in zip(box.offset, box.shape, strict=True))
        end = box.start + sum(
            (n - 1) * step for n, step in zip(box.shape, box.strides, strict=True)
        )
        if not 0 <= box.start <= end < len(memory):
            return False
        moved = memory[box.start :].as_strided(box.shape, box.strides)
        if not torch.equal(moved, given.view(box.whole)[part]):
            return False
    return True
