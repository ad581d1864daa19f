"""What a cloud remembers of the text file that it came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from sparseconv.io.class_names import ClassNames
from sparseconv.io.cloud import Array, Source
from sparseconv.io.columns import require_axes
from sparseconv.io.fields import find_field
from sparseconv.io.intensity import DECIBELS, says_decibels
from sparseconv.io.lengths import metres_in
from sparseconv.io.metadata import Metadata, from_comments

from .formulas import unguarded_comment
from .layout import FILLER, Layout, is_count, split, uncommented
from .numbers import is_missing
from .table import Block


@dataclass(frozen=True, eq=False)
class TextSource(Source):
    suffix: str
    encoding: str
    newline: str
    layout: Layout
    decimal: str
    promised: int | None
    positions: dict[str, int]
    """Where each column is in a row."""
    block: Block
    columns: dict[str, Array]
    """The values that were read from the ``block``."""
    declared: Metadata = field(default_factory=Metadata)
    padding: dict[str, int] = field(default_factory=dict)
    """The number of digits in each column of whole numbers that is filled up with zeros."""

    def __setstate__(self, state: dict[str, object]) -> None:
        """A cloud that was pickled by an earlier release lacks the last two fields."""
        self.__dict__.update({"declared": Metadata(), "padding": {}} | state)

    def metadata(self) -> Metadata:
        return self.declared

    def with_class_names(self, names: ClassNames) -> Source:
        """More lines would break programs that read the table. PTS is never written as text."""
        return super().with_class_names(names) if self.suffix == ".pts" else self

    def without_points(self) -> TextSource:
        return replace(self, block=Block(self.layout.separator), columns={})


def declared_by(layout: Layout, positions: dict[str, int], comments: Iterable[str]) -> Metadata:
    """What the titles, the header, the rows below it and the other ``comments`` say."""
    rows = [layout.header or [], *(split(line, layout.separator) for line in layout.subheaders)]
    commented = (split(uncommented(line), layout.separator) for line in layout.comments.values())
    rows += [row for row in commented if sum(metres_in(cell) is not None for cell in row) >= 3]

    def words_above(name: str) -> list[str]:
        return [name, *(row[positions[name]] for row in rows if positions[name] < len(row))]

    lines = (uncommented(line) for line in (*layout.titles, *comments) if not is_count(line))
    texts = [unguarded_comment(line).rstrip(",;\t") for line in lines if line.strip(FILLER)]
    axes = require_axes(positions)
    for name in (name for name in positions if name not in axes):
        words = [word for word in words_above(name)[1:] if word != name and not is_missing(word)]
        texts += [f"column {name}: {word}" for word in words if not says_decibels(word)]
    found = from_comments(texts, [words_above(name) for name in axes])
    intensity = find_field(positions, "intensity")
    if intensity is not None and any(map(says_decibels, words_above(intensity))):
        return replace(found, intensity=DECIBELS)
    return found
