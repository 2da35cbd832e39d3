"""A model with draft models for speculative decoding, which one stream updates together."""

from collections.abc import Sequence

from weightpulse import _core
from weightpulse._engines.model import Listed, Placements, Shadow, TracedModel

# The stream's names for the tensors of a draft model that has a checkpoint of its own.
DRAFT_PREFIX = "draft/"


class TargetModel(TracedModel):
    """A draft's `prefix` is DRAFT_PREFIX, or is empty if it loads the target's checkpoint."""

    drafts: Sequence[TracedModel] = ()
    _streamed: Sequence[TracedModel] = ()  # The drafts that the stream has tensors for.

    def place(self, tensors: Listed, started_from: Listed) -> Placements:
        self._streamed = ()
        placed = super().place(_under("", tensors), _under("", started_from))
        placed.unused += [each["name"] for each in _under(DRAFT_PREFIX, tensors)]
        self._own_layers, unplaced = len(placed.layers), _unplaced(placed)
        self._draft_layers: list[tuple[TracedModel, int]] = []
        for draft in self.drafts:
            draft.target = self
            theirs = draft.place(_under(draft.prefix, tensors), _under(draft.prefix, started_from))
            self._streamed = [*self._streamed, draft] if theirs.layers else self._streamed
            self._draft_layers += [(draft, number) for number in range(len(theirs.layers))]
            unplaced |= _unplaced(theirs)
            placed.boxes += theirs.boxes
            placed.transformed += theirs.transformed
            placed.layers += theirs.layers
        # A tensor that any of the models builds aside is built aside by all.
        placed.boxes = [box for box in placed.boxes if box.name not in unplaced]
        placed.unused = [*set(placed.unused).difference(*placed.layers)]
        return placed

    def has_moved(self) -> bool:
        return super().has_moved() or any(draft.has_moved() for draft in self._streamed)

    def build(self, number: int, whole: _core.WholeTensors) -> Shadow:
        if number < self._own_layers:
            return super().build(number, whole)
        draft, number = self._draft_layers[number - self._own_layers]
        return draft.build(number, whole)

    def write(self, names: list[str], whole: _core.WholeTensors) -> None:
        for draft in self._streamed:
            draft.write(names, whole)
        super().write([name for name in names if not name.startswith(DRAFT_PREFIX)], whole)

    def refresh(self) -> None:
        for draft in self._streamed:
            draft.refresh()
        super().refresh()


def _under(prefix: str, tensors: Listed) -> Listed:
    return [each for each in tensors if each["name"].startswith(DRAFT_PREFIX) == bool(prefix)]


def _unplaced(placements: Placements) -> set[str]:
    return set().union(*placements.layers) - {box.name for box in placements.boxes}
