"""Keeping spreadsheets from running text as a formula: an apostrophe before it marks it as text."""

from __future__ import annotations

import re

# Spreadsheets pass over blanks and control characters, and know the full-width signs too.
_START = r"[\s\x00-\x1f\u200b\ufeff'\"]*[-=+@\uff0d\uff1d\uff0b\uff20]"
_FORMULA = re.compile(_START)
# A spreadsheet splits a comment into cells as well. The negative numbers of WKT do no harm.
_CELL_OF_COMMENT = r"(?!-[\d.]+[\],])(?=[ '\"]{0,99}[-=+@])"
# Where a cell of a line begins a formula: it is neither a number nor a rule such as "-----".
_FORMULA_IN_LINE = re.compile(
    r'((?:^|[,;\t])"?)(?=[ \r]{0,99}[-=+@])(?! *(?:[-+][\d.]+|[-=+ ]+)(?:$|[,;\t"\]]))'
)


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def guarded_comment(text: str) -> str:
    return re.sub(rf"(?<=[,;\t]){_CELL_OF_COMMENT}", "'", text)


def guarded_line(line: str) -> str:
    """A title or comment of the file that is written back. One that was guarded stays as it is."""
    return _FORMULA_IN_LINE.sub(r"\1'", line)


def unguarded_comment(text: str) -> str:
    return re.sub(rf"(?<=[,;\t])'{_CELL_OF_COMMENT}", "", text)
