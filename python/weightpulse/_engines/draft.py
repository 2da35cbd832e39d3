"""A model with a draft model for speculative decoding, which one stream updates together."""

import dataclasses

from weightpulse import _core
from weightpulse._engines.model import Listed, Placements, Shadow, TracedModel

# The stream's names for the tensors of a draft model that has a checkpoint of its own.
DRAFT_PREFIX = "draft/"


class TargetModel(TracedModel):
    """`draft.prefix` is DRAFT_PREFIX, or is empty if the draft loads the target's checkpoint."""

    draft: TracedModel | None = None
    _with_draft: TracedModel | None = None
    _own_layers = 0

    def place(self, tensors: Listed, started_from: Listed) -> Placements:
        self._with_draft = None
        own = super().place(_not_of_a_draft(tensors), _not_of_a_draft(started_from))
        own.unused += [each["name"] for each in tensors if each["name"].startswith(DRAFT_PREFIX)]
        if not (draft := self.draft):
            return own
        draft.target = self
        theirs = draft.place(
            *(
                [each for each in listed if each["name"].startswith(draft.prefix)]
                if draft.prefix
                else _not_of_a_draft(listed)
                for listed in (tensors, started_from)
            )
        )
        if not theirs.layers:
            return own
        self._with_draft, self._own_layers = draft, len(own.layers)
        # A tensor that either model builds aside is built aside by both.
        unplaced = _unplaced(own) | _unplaced(theirs)
        return dataclasses.replace(
            own,
            boxes=[box for box in own.boxes + theirs.boxes if box.name not in unplaced],
            unused=[*set(own.unused).difference(*theirs.layers)],
            transformed=own.transformed + theirs.transformed,
            layers=own.layers + theirs.layers,
        )

    def has_moved(self) -> bool:
        return super().has_moved() or bool(self._with_draft and self._with_draft.has_moved())

    def build(self, number: int, whole: _core.WholeTensors) -> Shadow:
        if self._with_draft and number >= self._own_layers:
            return self._with_draft.build(number - self._own_layers, whole)
        return super().build(number, whole)

    def write(self, names: list[str], whole: _core.WholeTensors) -> None:
        if self._with_draft:
            self._with_draft.write(names, whole)
        super().write([name for name in names if not name.startswith(DRAFT_PREFIX)], whole)

    def refresh(self) -> None:
        if self._with_draft:
            self._with_draft.refresh()
        super().refresh()


def _not_of_a_draft(tensors: Listed) -> Listed:
    return [each for each in tensors if not each["name"].startswith(DRAFT_PREFIX)]


def _unplaced(placements: Placements) -> set[str]:
    return set().union(*placements.layers) - {box.name for box in placements.boxes}
