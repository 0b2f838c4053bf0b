"""A CSV file with a heading, as spreadsheets and people write it, into the cells of the columns that are wanted."""

import csv
import re
from collections.abc import Iterator, Sequence

from kernelkiln.base.errors import KilnError, closest
from kernelkiln.base.tools import Notify

# Spreadsheets may write this above the heading.
_SEPARATOR_HINT = re.compile(r"sep=[,;\t]")
Row = tuple[str, list[str]]
"""Where a row begins, and its cells."""


def is_blank(line: str) -> bool:
    """Whether a line holds only separators, a comment or a spreadsheet's hint."""
    return not line.partition("#")[0].strip(" \t,;") or bool(_SEPARATOR_HINT.fullmatch(line))


def _row_at(lines: Sequence[str], start: int, delimiter: str, where: str) -> tuple[list[str], int]:
    """The cells of the row that begins at this line, and how many lines it has."""

    def read(strict: bool) -> tuple[list[str], int]:
        # The empty line at the end is read only by a quote that is still open.
        rest = (f"{lines[index].strip(' ')}\n" if index < len(lines) else "" for index in range(start, len(lines) + 1))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=strict)
        return next(reader), reader.line_num

    try:
        cells, length = read(strict=False)
        # Two stray quotes would hide the rows between them, so a row of several lines must be flawless.
        return (cells, length) if length == 1 else read(strict=True)
    except csv.Error:
        raise KilnError(f"{where}: a quote opens in this row and is not closed; close it, or remove it") from None


def _rows(lines: Sequence[str], file: str, delimiter: str) -> Iterator[Row]:
    start = 0
    while start < len(lines):
        length, where = 1, f"{file}:{start + 1}"
        if not is_blank(lines[start]):
            cells, length = _row_at(lines, start, delimiter, where)
            yield where, [cell.strip() for cell in cells]
        start += length


def name_meant(word: str, names: Sequence[str]) -> str | None:
    """The name that a word is, in any case. One that is spelled exactly so goes first."""
    spellings = {name.lower(): name for name in names} | {name: name for name in names}
    return spellings.get(word) or spellings.get(word.lower())


def _wanted_columns(heading: Sequence[str], names: Sequence[str], where: str) -> dict[int, str]:
    columns = {index: name for index, title in enumerate(heading) if (name := name_meant(title, names))}
    if not columns:
        raise KilnError(f"{where}: the heading names none of {', '.join(names)}; make the first line name the columns")
    if twice := [name for name in names if list(columns.values()).count(name) > 1]:
        raise KilnError(f"{where}: two columns are called {twice[0]}; rename one")
    lacking = [name for name in names if name not in columns.values()]
    for index, title in enumerate(heading):
        if index not in columns and (meant := closest(title, lacking)):
            raise KilnError(f"{where}: no size or axis is called '{title}'; call it '{meant}', or 'remark' to skip it")
    return columns


def read_table(text: str, file: str, names: Sequence[str], note: Notify) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, and its cells that are not empty. In the columns of `names`, a `#` begins a comment."""
    lines = text.split("\n")
    first = next(line for line in lines if not is_blank(line))
    outside_quotes = re.sub(r'"[^"]*"', "", first).partition("#")[0]
    rows = _rows(lines, file, next((mark for mark in "\t;," if mark in outside_quotes), " "))
    where, titles = next(rows)
    heading = _before_comment(titles, range(len(titles)))
    columns = _wanted_columns(heading, names, where)
    if others := [title for index, title in enumerate(heading) if title and index not in columns]:
        note(f"{file}: no size or axis is called {' or '.join(map(repr, others))}, so that is taken for a remark")
    for where, cells in rows:
        cells = _before_comment(cells, [*columns, len(heading)])
        # A number such as 1,024 shifts the cells after it, so a remark that holds separators must not start like one.
        if any(cells[len(heading) :]) and not re.match(r"[^\d.]", next(filter(None, cells[max(columns) + 1 :]))):
            raise KilnError(f"{where}: the row has more cells than the heading; write numbers without separators")
        if entry := {name: cells[index] for index, name in columns.items() if index < len(cells) and cells[index]}:
            yield where, entry


def _before_comment(cells: list[str], places: Sequence[int]) -> list[str]:
    """The cells up to the first `#` in one of these places."""
    for index in places:
        if index < len(cells) and "#" in cells[index]:
            return [*cells[:index], cells[index].partition("#")[0].strip()]
    return cells
