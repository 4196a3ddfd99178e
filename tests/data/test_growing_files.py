"""Files that are still being written, and taking a part of the data."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import write_jsonl

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers.sources import evenly, records_of

ROWS = [{"prompt": text, "id": str(n)} for n, text in enumerate(["Why?", 'Say "é"\nor 潮, 🌊.', "a\\b", "Last one"])]


def read(path, growing=True, **keys):
    return [record.value for record in records_of([[path]], DataSettings(**keys), True, growing)]


def as_lines(rows, ascii_only=False):
    return "".join(json.dumps(row, ensure_ascii=ascii_only) + "\n" for row in rows)


def as_table(rows):
    text = io.StringIO()
    csv.writer(text).writerows([["prompt", "id"], *(row.values() for row in rows)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "write", "ending"),
    [
        ("log.jsonl", as_lines, 1),
        ("ascii.jsonl", lambda rows: as_lines(rows, ascii_only=True), 1),
        ("log.json", lambda rows: json.dumps(rows, indent=1, ensure_ascii=False), 2),
        ("log.csv", as_table, 1),
    ],
)
def test_a_text_file_that_is_cut_at_any_byte_gives_exactly_its_whole_records(tmp_path, name, write, ending):
    """`ending` counts the bytes after a record that need not be there yet. A table's are half of its line break."""
    whole = write(ROWS).encode()
    ends = [len(write(ROWS[:count]).encode()) - ending for count in range(1, len(ROWS) + 1)]
    for length in range(len(whole) + 1):
        (tmp_path / name).write_bytes(whole[:length])
        assert read(tmp_path / name) == ROWS[: sum(end <= length for end in ends)], whole[:length]


def test_a_binary_file_that_is_cut_gives_no_wrong_record(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "log.parquet")
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(as_lines(ROWS).encode()))
    for file in tmp_path.iterdir():
        whole = file.read_bytes()
        for length in [*range(12), *range(12, len(whole), 7)]:
            file.write_bytes(whole[:length])
            found = read(file)
            assert found == ROWS[: len(found)]
        file.write_bytes(whole)
        assert read(file) == ROWS


def test_damage_before_the_end_is_still_an_error_and_so_is_a_cut_for_other_commands(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"prompt": "a" "b"}\n' + as_lines(ROWS))
    with pytest.raises(UserError, match="line 1 is not valid JSON"):
        read(tmp_path / "log.jsonl")
    (tmp_path / "log.jsonl").write_bytes('{"prompt": "潮'.encode()[:-1])
    with pytest.raises(UserError, match="line 1 is not valid JSON"):
        read(tmp_path / "log.jsonl", growing=False)


@given(st.integers(0, 300), st.integers(0, 400))
def test_an_even_draw_takes_one_item_from_each_stretch(total, wanted):
    drawn = list(evenly(range(total), total, wanted))
    assert len(drawn) == min(total, wanted)
    assert all(abs(item - place * total / len(drawn)) <= total / len(drawn) + 1 for place, item in enumerate(drawn))


def test_a_limit_follows_no_period_and_notices_a_changed_file(tmp_path):
    file = write_jsonl(tmp_path / "data.jsonl", [{"prompt": str(number)} for number in range(1000)])
    numbers = [int(row["prompt"]) for row in read(file, False, limit=100)]
    assert len(numbers) == 100 and len({number % 10 for number in numbers}) == 10 and max(numbers) >= 990
    write_jsonl(file, [{"prompt": str(number)} for number in range(200)])
    assert len(read(file, False, limit=100)) == 100
