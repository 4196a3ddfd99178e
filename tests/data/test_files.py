"""Files as people have them give the clean file's conversations, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from preparing import assistant, call, listed, prepare, prepare_rows, user
from tiny import chat, write_jsonl

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers import containers
from dflash_ddp.data.readers.sources import read_conversations

PAIRS = [("1, 2; 3?", "007"), ('Say "NA"\non two lines', "NA"), ("Café\u2028\t🌊", "[1]"), ("Long", "x" * 140_000)]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CHATS = [chat(*pair) for pair in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def columnar(write, rows):
    file = io.BytesIO()
    write(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def arrow_file(rows, file):
    with pa.ipc.new_file(file, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=3)


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, **data):
    return [tuple(turn["content"] for turn in one.messages) for one in read_conversations(path, DataSettings(**data))]


FILES = {
    "clean.jsonl": LINES,
    "windows.jsonl": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n").rstrip(),
    "lines.json": LINES,
    "lines.txt": LINES,
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES.split("\n")[:-1]),
    "varying.jsonl": "\n".join(json.dumps(row | {"id": v}) for row, v in zip(ROWS, [1, "a", [2], {}], strict=True)),
    "array.jsonl": json.dumps(CHATS),
    "python.json": json.dumps([row | {"score": float("nan"), "id": 2**64} for row in ROWS]),
    "indented.json": json.dumps(ROWS, indent=2),
    "frames.jsonl.gz": gzip.compress(LINES.encode()[:50]) + gzip.compress(LINES.encode()[50:]),
    "frames.jsonl.zst": zstd(LINES.encode()[:50]) + zstd(LINES.encode()[50:]),
    "table.csv.bz2": bz2.compress(table().encode()),
    "lines.jsonl.xz": lzma.compress(LINES.encode()),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}),
    "chats.parquet": columnar(pq.write_table, CHATS),
    "chats.arrow": columnar(arrow_file, CHATS),
    "clean.csv": table(),
    "excel.CSV": "\ufeff" + (table(header=("Question ", "ANSWER"), delimiter=";") + ";\n\n").replace("\n", "\r\n"),
    "titled.csv": "Question\nExported, in full\n\n" + table(),
    "tabs.csv": table(delimiter="\t"),
    "tabs.tsv": table(delimiter="\t"),
    "joined.csv": table(PAIRS[:2]) + table(PAIRS[2:]),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "messages.csv": table([[json.dumps(row["messages"])] for row in CHATS], ["messages"]),
    "lists.csv": table([[json.dumps([turn]) for turn in row["messages"]] for row in CHATS], ["prompt", "completion"]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_conversations(tmp_path, name):
    path = saved(tmp_path, name, FILES[name])
    assert read(path) == PAIRS
    assert listed(prepare(tmp_path, path, max_length=80)) == listed(prepare_rows(tmp_path, CHATS, max_length=80))


BROKEN = {
    "line.jsonl": (LINES + '\n{"question": "a",\n' + LINES, "line 6 is not valid JSON"),
    "last.jsonl": (LINES[:-9], "line 4 is not valid JSON"),
    "array.json": (json.dumps(ROWS)[:-1], "cut off"),
    "pointer.jsonl": ("version https://git-lfs\n", "line 1 is not valid JSON.*git-lfs"),
    "latin.jsonl": ('{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2 is not UTF-8"),
    "latin.csv": ("text\na\né".encode("cp1252"), "line 3 is not UTF-8"),
    "wide.csv": (table().encode("utf-16"), "line 1 is not UTF-8"),
    "nul.csv": ("text\na\0\n", "line 2 .*holds a NUL character"),
    "wide.json": (LINES.encode("utf-16-le"), "line 1 is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-4], "cut off"),
    "cut.jsonl.zst": (zstd(LINES.encode()) + zstd(LINES.encode())[:-4], "cut off"),
    "cut.jsonl.xz": (lzma.compress(LINES.encode())[:-4], "cut off"),
    "inches.tsv": ('prompt\tanswer\n"To be\tA play\nA fish\tCod\nAnd 72"\tSix feet\n', "line 2 opens a quote.*line 4"),
    "pandas.csv": (table([[[user("Hi")], [assistant("Yes")]]], ["prompt", "completion"]), "as Python prints them"),
    "cut.parquet": (FILES["chats.parquet"][:-20], "cut off"),
    "book.xlsx": (b"PK\x03\x04....", "workbook"),
    "commas.csv": ("question,answer\nOne,1\nTwo,2, or so\n", "line 3 has 3 cells where the header has 2"),
    "break.csv": ("question,answer\nOne,1\nor so\n", "line 3 has 1 cell where"),
    "quote.csv": ('question,answer\nOne,"1\nTwo,2\n', "line 2 has a quote that is not closed"),
    "twice.csv": ("question,answer,Answer\na,b,c\n", "column answer twice"),
    "unknown.csv": ("title;body\na;b\n", "the columns are title, body"),
    "empty.csv": ("", "no usable record"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "line 1 nests deeper than the limit of 100"),
    "deeper.json": ('{"x": ' * 100_000, "line 1 nests deeper"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name):
    content, cause = BROKEN[name]
    with pytest.raises(UserError, match=f"(?s){name}.*{cause}"):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize("name", ["clean.jsonl", "indented.json", "clean.csv", "chats.parquet"])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(containers, "MAX_RECORD_SIZE", 100_000)
    with pytest.raises(UserError, match=r"(line|record) [46].* is over the limit"):
        read(saved(tmp_path, name, FILES[name]))


@given(st.lists(st.tuples(st.text(min_size=1), st.text()), min_size=1, max_size=5), st.integers(1, 40), st.booleans())
def test_json_reads_alike_wherever_its_chunks_end(pairs, chunk, array):
    rows = [chat(*pair) | {"unused": [None, True, -1.5e-7]} for pair in pairs]
    text = json.dumps(rows, indent=1) if array else "\n".join(map(json.dumps, rows))
    found = containers.json_records(Path("chunks.json"), io.StringIO(text), chunk_size=chunk)
    assert [record.value for record in found] == rows


@pytest.mark.parametrize("header", [("id", "prompt", "response"), ("id", "prompt", "topic")])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_table_inside_a_cell_is_text(tmp_path, header, delimiter):
    quiz = "Sure:\n" + table([("2+2", "4", "easy")], ("question", "answer", "label"), delimiter=delimiter)
    found = read(saved(tmp_path, "a.csv", table([(0, quiz, quiz), (1, "Next", "Yes")], header)))
    assert [each[0] for each in found] == [quiz, "Next"]


def test_a_file_of_a_folder_is_read_or_named(tmp_path, said):
    taken = ["a.jsonl", "b.jsonl.xz", "c.jsonl.1", "c.jsonl.2026-01-31", "license.csv.jsonl", "state.2024.jsonl"]
    left = ["d.txt", "metadata.jsonl", "old.jsonl.bak", "test.jsonl", "runs/one/metrics.jsonl"]
    for name in [*taken, *left]:
        line = json.dumps({"prompt": name}).encode()
        saved(tmp_path, name, lzma.compress(line) if name.endswith(".xz") else line)
    saved(tmp_path, "runs/one/train.log", "")
    assert read(tmp_path) == [(name,) for name in taken]
    assert all(name.removesuffix("/metrics.jsonl") in said.text for name in left)
    said.clear()
    assert read(f"{tmp_path}/[ad]*") == [("a.jsonl",)] and "d.txt" in said.text


def test_a_folders_card_declares_its_subsets_and_splits(tmp_path, said):
    parts = {"default": {"train": "all/*"}, "sums": {"train": "sums/x*", "check": "sums/y*"}}
    configs = [
        {"config_name": name, "data_files": [{"split": split, "path": path} for split, path in splits.items()]}
        for name, splits in parts.items()
    ]
    saved(tmp_path, "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in ("all/a", "all/b", "sums/x", "sums/y"):
        saved(tmp_path, f"{name}.jsonl", json.dumps({"prompt": name}))
    assert read(tmp_path) == [("all/a",), ("all/b",)] and "sums/x.jsonl" in said.text
    assert read(tmp_path, subset="sums") == [("sums/x",)]
    assert read(tmp_path, subset="sums", split="check") == [("sums/y",)]
    with pytest.raises(UserError, match=r"data\.subset=sum:.*sums"):
        read(tmp_path, subset="sum")
    (tmp_path / "README.md").unlink()
    assert read(tmp_path, subset="all") == [("all/a",), ("all/b",)]
    with pytest.raises(UserError, match="no subset named sum"):
        read(tmp_path, subset="sum")


def test_records_stream_before_the_file_is_read(tmp_path):
    rows = read_conversations(saved(tmp_path, "a.json", json.dumps(ROWS * 20)[:-9]), DataSettings())
    assert next(rows).messages == CHATS[0]["messages"]


def test_folders_globs_and_lists_keep_their_order_and_their_split(tmp_path):
    for name in [
        "b/train-2.jsonl",
        "b/train-1.jsonl",
        "b/test.jsonl",
        "b/.hidden.jsonl",
        "b/.git/x.json",
        "latest.json",
    ]:
        saved(tmp_path, name, json.dumps({"text": name}))
    saved(tmp_path, "b/extra.csv", "prompt\nextra\n")
    saved(tmp_path, "b/README.md", "# Chats")
    saved(tmp_path, "b/dataset_infos.json", '{"text": "metadata"}')
    train = [("b/train-1.jsonl",), ("b/train-2.jsonl",)]
    assert read(tmp_path / "b") == [("extra",), *train]
    assert read(tmp_path / "b", split="test") == [("b/test.jsonl",)]
    assert read([f"{tmp_path}/b/tr*", tmp_path / "latest.json"]) == [*train, ("latest.json",)]


def test_a_folder_without_a_train_split_lists_its_splits(tmp_path):
    for split in ("train_sft", "test_sft"):
        saved(tmp_path, f"data/{split}-00000-of-00001.jsonl", json.dumps({"text": split}))
    with pytest.raises(UserError, match=r"data\.split to one of: test_sft, train_sft"):
        read(tmp_path)
    assert read(tmp_path, split="train_sft") == [("train_sft",)]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("here/chats", "not a file or folder"),
        ("gone/chats.jsonl", "not a file or folder"),
        ("chats", "not a file or folder"),
        ("here/*.jsonl", "No file matches"),
        ("here", "holds no .jsonl"),
        ([], "names no data"),
    ],
)
def test_a_mistyped_path_is_named_without_asking_the_hub(tmp_path, monkeypatch, path, cause):
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: pytest.fail("asked the hub"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(UserError, match=cause):
        read(path)


def test_saved_and_hub_data_sets_give_the_chosen_split(tmp_path, monkeypatch):
    import datasets

    splits = {"train": datasets.Dataset.from_list(CHATS), "test": datasets.Dataset.from_list(CHATS[:2])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    saved(tmp_path, "saved/train/cache-1.arrow", FILES["chats.arrow"])
    assert read(tmp_path / "saved") == read(tmp_path / "saved/train") == PAIRS
    assert read(tmp_path / "saved", split="test") == PAIRS[:2]
    with pytest.raises(UserError, match="one of: train, test"):
        read(tmp_path / "saved", split="dev")
    shutil.copytree(tmp_path / "saved", tmp_path / "partial", ignore=shutil.ignore_patterns("test"))
    assert read(tmp_path / "partial") == PAIRS

    def load_dataset(name, subset, revision):
        if (name, subset) != ("owner/chats", "small"):
            raise ConnectionError("no such data set")
        return datasets.load_from_disk(tmp_path / "saved")

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/chats", subset="small", split="test") == PAIRS[:2]
    with pytest.raises(UserError, match="one of: train, test"):
        read("owner/chats", subset="small", split="dev")
    with pytest.raises(UserError, match="owner/chat is not a file or folder"):
        read("owner/chat")
    next(tmp_path.glob("saved/train/data-*.arrow")).unlink()
    with pytest.raises(UserError, match="not a whole saved data set"):
        read(tmp_path / "saved")


def test_fields_that_arrow_holds_as_json_are_decoded(tmp_path):
    import datasets

    turn = {"role": datasets.Value("string"), "content": datasets.Json(), "tool_calls": datasets.List(datasets.Json())}
    answer = assistant([{"type": "text", "text": "Now"}], tool_calls=[call("tide", {"day": 1})])
    rows = [{"messages": [user("When?") | {"tool_calls": None}, answer]}]
    dataset = datasets.Dataset.from_list(rows, datasets.Features(messages=datasets.List(turn)))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    paths = [write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "saved", tmp_path / "a.parquet"]
    expected = [user("When?"), answer | {"content": "Now"}]
    assert [one.messages for one in read_conversations(paths, DataSettings())] == [expected] * 3
