"""Working out how a text file is laid out: its separator, its header and its first point."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sparseconv.io.columns import find_axes
from sparseconv.io.errors import InputError
from sparseconv.io.intensity import says_decibels

from .numbers import is_missing, is_number

# A space stands for any run of blanks. It precedes the comma, which may be a decimal mark.
_SEPARATORS = ("\t", ";", "|", " ", ",", ":")
_SAMPLE_LINES = 200
# A spreadsheet's errors, such as #N/A, #REF! and #DIV/0!, are cells and not comments.
COMMENT = re.compile(r"\s*(?:#(?!N/A|[A-Z][A-Z/0]+[!?])|//|%|```)+")
# Where the first column holds names, a row such as "#7,1,2,3" is a point.
_COMMENT_UNLESS_NAME = re.compile(
    rf"(?!\s*#\d[^\s,;|]*(?:[\s,;|:\"]+[-+\u2212]?\.?\d[^\s,;|]*){{3}}){COMMENT.pattern}"
)
# What a spreadsheet leaves when it adds a column to lines that it took for single cells.
_STRAY_SEPARATOR = re.compile(r"(?<=\d)[,;](?=[A-Za-z]|\s*$)")
FILLER = ' \t,;|"\0\x1a\u00a0'


@dataclass(frozen=True)
class Layout:
    separator: str
    titles: list[str]
    """The lines before the header or, without one, before the first point."""
    header: list[str] | None
    header_prefix: str
    """The comment sign before the header, if any."""
    header_line: str | None
    start: int
    """The index of the first point's line."""
    count: int | None
    """The number that stands alone before that line, as in PTS."""
    comments: dict[int, str]
    """Those between the header and that line, by their numbers."""
    subheaders: tuple[str, ...] = ()
    """The other lines there that say something of each column, such as its unit."""
    starts_with_names: bool = False
    """Whether the first column is known not to be a coordinate."""

    @property
    def comment(self) -> re.Pattern[str]:
        return _COMMENT_UNLESS_NAME if self.starts_with_names else COMMENT


def split(line: str, separator: str) -> list[str]:
    if '"' not in line:
        if separator != " ":
            return list(map(str.strip, line.split(separator)))
        return (_STRAY_SEPARATOR.sub(" ", line) if "," in line or ";" in line else line).split()
    if separator == " ":
        line = line.strip()
    found = _cell_pattern(separator).findall(line + separator)
    return [(quoted.replace('""', '"') + rest).strip() for quoted, rest in found]


@functools.cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    """A cell's quoted part, and the rest. The csv module would refuse a long one."""
    end = r"\s" if separator == " " else re.escape(separator)
    blanks = r"\s*" if separator == " " else " *"
    return re.compile(rf'{blanks}(?:"([^"]*(?:""[^"]*)*)")?([^{end}]*)[{end}]')


def find_separator(lines: Sequence[str], comment: re.Pattern[str] = COMMENT) -> str | None:
    """The one that gives the most lines of one width with three numbers; None if there are none."""
    sample = [line[:10_000] for line in _sample(lines) if not comment.match(line)]

    def score(separator: str) -> tuple[int, float]:
        rows = [split(line, separator) for line in sample]
        rows = [row for row in rows if count_numbers(row) >= 3]
        if not rows:
            return 0, 0
        share = sum(map(count_numbers, rows)) / sum(bool(cell) for row in rows for cell in row)
        return max(Counter(map(len, rows)).values()), share

    scores = {separator: score(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    if scores[best][0]:
        return best
    headers = [uncommented(line[:10_000]) for line in _sample(lines)]
    return next((s for s in _SEPARATORS for line in headers if find_axes(split(line, s))), None)


def find_layout(lines: Iterable[str], columns: Sequence[str] | None) -> Layout:
    """``columns`` are the names that the user gave, if any."""
    with suppress(InputError):
        layout = _find_layout(iter(lines), _COMMENT_UNLESS_NAME)
        names = columns or layout.header or ()
        if (axes := find_axes(names)) and names[0] not in axes:
            return replace(layout, starts_with_names=True)
    return _find_layout(iter(lines), COMMENT)


def _find_layout(rest: Iterator[str], comment: re.Pattern[str]) -> Layout:
    lines = list(itertools.islice(rest, 10 * _SAMPLE_LINES))
    if (separator := find_separator(lines, comment)) is None:
        first = next(iter(_sample(lines)), "")
        raise InputError(f"expected rows of at least three numbers; the file begins {first[:60]!r}")
    start, header_at, header = _find_start(lines, rest, separator, comment)
    header_line = None if header_at is None else lines[header_at]
    prefix = COMMENT.match(header_line or "")
    titles, sign = lines[: start if header_at is None else header_at], prefix[0] if prefix else ""
    counts = (int(line.strip(FILLER)) for line in _sample(lines[:start])[-1:] if is_count(line))
    # The lines before a header are titles, whatever they hold.
    between = range(0 if header_at is None else header_at + 1, start)
    comments = {i + 1: lines[i] for i in between if comment.match(lines[i])}
    others = (lines[i] for i in between if header and i + 1 not in comments)
    subheaders = tuple(line for line in others if line.strip(FILLER) and not is_count(line))
    count = next(counts, None)
    return Layout(separator, titles, header, sign, header_line, start, count, comments, subheaders)


def _find_start(
    lines: list[str], more: Iterator[str], separator: str, comment: re.Pattern[str]
) -> tuple[int, int | None, list[str] | None]:
    """The index of the first point's line, and the index and cells of the header.

    ``lines`` is kept ahead of the search, by taking ``more``.
    """
    before: list[int] = []
    width = 0
    for index, line in enumerate(lines):
        lines += itertools.islice(more, 1)
        if not line.strip(FILLER):
            continue
        cells = split(line, separator)
        # Two numbers at the start make a damaged point, which must not pass for a title.
        if not comment.match(line) and (count_numbers(cells) >= 3 or count_numbers(cells[:3]) >= 2):
            later = [split(other, separator) for other in _sample(lines[index + 1 : index + 9])]
            # A title may have numbers too, as in a date.
            wordy = not is_number(cells[0]) and len(cells) - count_numbers(cells) >= 2
            wordy &= not (later and all(count_numbers(row[1:4]) == 3 for row in (cells, *later)))
            if not (wordy and later and all(len(other) != len(cells) for other in later)):
                start, width = index, len(cells)
                break
        before.append(index)
    else:
        start = len(lines)

    for index in reversed(before[-_SAMPLE_LINES:]):
        text, sign = uncommented(lines[index]), COMMENT.match(lines[index])
        for candidate in (separator, *_SEPARATORS):
            cells = split(re.sub(r" +(?=[(\[])", "", text) if candidate == " " else text, candidate)
            prose = sign and width and len(cells) != width
            if find_axes(cells) and not prose:
                rest = [i for i in before if i > index and not comment.match(lines[i])]
                # A row of units or a count may follow the header; anything else is a point.
                points = [
                    i
                    for i in rest
                    if _is_point(split(lines[i], separator), cells) and not is_count(lines[i])
                ]
                return min([start, *points]), index, cells
    if before and not COMMENT.match(lines[before[-1]]):
        cells = split(lines[before[-1]], separator)
        if len(cells) == width and sum(map(bool, cells)) >= 3:
            return (before[-1], None, None) if is_number(cells[0]) else (start, before[-1], cells)
    return start, None, None


def _is_point(row: list[str], header: list[str]) -> bool:
    """Whether a row below the header has a number, or is a point whose place is missing."""
    places = [header.index(name) for name in find_axes(header) or ()]
    if count_numbers(row) or len(row) != len(header):
        return bool(count_numbers(row))
    # A dash stands for no unit, and a column of names may have nothing at all.
    has_units = next(filter(None, row), "") == "-" or any(map(says_decibels, row))
    return not has_units and all(is_missing(row[i]) for i in places)


def _sample(lines: Sequence[str]) -> list[str]:
    return [line for line in lines[: 10 * _SAMPLE_LINES] if line.strip(FILLER)][:_SAMPLE_LINES]


def uncommented(line: str) -> str:
    return line[comment.end() :] if (comment := COMMENT.match(line)) else line


def count_numbers(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells))


def is_count(line: str) -> bool:
    return len(line) < 40 and line.strip(FILLER).isdecimal()
