"""The records of a CSV or TSV file."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TextIO

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers import records
from dflash_ddp.data.readers.messages import column_name
from dflash_ddp.data.readers.records import Record, too_large, utf8


def _lines(path: Path, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(records.MAX_RECORD_SIZE + 1), ""), 1):
        if len(line) > records.MAX_RECORD_SIZE:
            raise too_large(f"{path}, line {number}")
        yield utf8(line, path, number)


def _find_header(path: Path, head: list[str], used: Collection[str]) -> tuple[int, str]:
    """Its line and its delimiter. A title may stand above it, and a quoted cell below may hold another table."""
    choices = []
    for preference, delimiter in enumerate("\t,;|" if ".tsv" in path.name.lower() else ",\t;|"):
        reader, line, found = csv.reader(head, delimiter=delimiter, skipinitialspace=True), 0, []
        for cells in reader:
            found += [(line, cells)] if any(cells) else []
            line = reader.line_num
        for (line, cells), following in zip_longest(found, [len(cells) for _, cells in found[1:]]):
            known = len({column_name(cell) for cell in cells if column_name(cell) in used})
            clear = known > 1 or (known == 1 and all(cells[1:]) and len(cells) == following and len(cells) > 1)
            choices.append((not clear, not known, line, -known, -len(cells), preference, delimiter))
    return (best[2], best[-1]) if (best := min(choices, default=None)) else (0, ",")


def _could_be_lines(cells: list[str]) -> bool:
    """Whether a quoted cell may have swallowed whole records. Many programs write tabs, and never quote."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(len(parts := line.split("\t")) == len(cells) > 1 and all(parts) for line in lines)


def read_table(path: Path, text: TextIO, used: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(records.MAX_RECORD_SIZE)
    lines = _lines(path, text)
    head = list(islice(lines, 30))
    above, delimiter = _find_header(path, head, used)
    if "".join(head[:above]).strip():
        log.info(f"The header of {path} is line {above + 1}; what stands above it is not read.")
    spaced = bool(head) and f"{delimiter} " in head[above]
    reader = csv.reader(chain(head[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    origin = f"{path}, line {above + 1}"
    try:
        header = [column_name(cell) for cell in next(reader, [])]
        if twice := [name for name in used if header.count(name) > 1]:
            raise UserError(f"{origin} names the column {twice[0]} twice; rename one of them.")
        needed = max((place + 1 for place, name in enumerate(header) if name in used), default=0)
        while True:
            origin = f"{path}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if not any(map(str.strip, cells)) or (len(cells) > 1 and list(map(column_name, cells)) == header):
                continue
            if needed and (len(cells) < needed or any(map(str.strip, cells[len(header) :]))):
                raise UserError(
                    f"{origin} has {len(cells)} cells where the header has {len(header)}; fill the record, and put "
                    f"double quotes round a cell that holds {delimiter!r} or a line break."
                )
            if delimiter == "\t" and _could_be_lines(cells):
                raise UserError(
                    f"{origin} opens a quote that ends on line {above + reader.line_num}, and each line between "
                    "looks like a record. If they are, quote the cell and double its quotes; or save it as CSV."
                )
            record = {name: cell or None for name, cell in zip(header, cells, strict=False)}
            yield Record(record, origin, sum(map(len, cells)))
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(origin) from None
        raise UserError(f"{origin} has a quote that is not closed, or not doubled inside a cell ({error}).") from None
