"""Reading records with images: their forms, their identity, and bad ones."""

import base64
import io
import json
import shutil
import tempfile
import threading
import zlib
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import CPU, features_packed
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from PIL import Image
from seeing import Oracle, asking, bomb, corpus_of, data_url, picture, prepared, seeing, settings_for, turn
from tiny import ROOT, write_jsonl

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.images.marks import MARK, end_between_images, image_ids
from dflash_ddp.images.store import ImageStore, decode
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.prefill import Target
from dflash_ddp.target.vision import Vision

GOOD = [asking(picture(seed), "What?", answer="Blocks.") for seed in range(3)]

# A conversation is a list of exchanges. Each has the pieces of a question, which are texts and pictures, and an answer.
WORDS = st.text("abc é<>?", min_size=1, max_size=6).map(lambda text: f"x{text}x")
PICTURES = st.builds(
    picture, st.integers(0, 3), st.sampled_from([(64, 64), (100, 40)]), st.sampled_from(["PNG", "JPEG"])
)
EXCHANGES = st.lists(st.tuples(st.lists(WORDS | PICTURES, min_size=1, max_size=3), WORDS), min_size=1, max_size=2)


def messages_of(exchanges, content):
    turns = [[{"role": "user", "content": content(pieces)}, turn("assistant", answer)] for pieces, answer in exchanges]
    return [each for pair in turns for each in pair]


def in_parts(image_part, text="text"):
    return lambda pieces: [
        {"type": text, "text": each} if isinstance(each, str) else image_part(each) for each in pieces
    ]


def tagged(pieces, tag="<image>"):
    return "".join(each if isinstance(each, str) else tag for each in pieces)


def pictures_of(exchanges):
    return [each for pieces, _ in exchanges for each in pieces if isinstance(each, bytes)]


def saved(folder, data):
    path = f"pictures/{zlib.crc32(data)}.png"
    (folder / "pictures").mkdir(exist_ok=True)
    (folder / path).write_bytes(data)
    return path


def openai_log(exchanges, _folder):
    *history, answer = messages_of(
        exchanges, in_parts(lambda data: {"type": "image_url", "image_url": {"url": data_url(data)}})
    )
    return {"request": {"messages": history}, "response": {"choices": [{"message": answer, "finish_reason": "stop"}]}}


def responses_log(exchanges, _folder):
    content = in_parts(lambda data: {"type": "input_image", "image_url": data_url(data)}, "input_text")
    *history, answer = messages_of(exchanges, content)
    output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer["content"]}]}]
    return {"request": {"input": history}, "response": {"output": output}}


def anthropic_log(exchanges, _folder):
    def part(data):
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()},
        }

    *history, answer = messages_of(exchanges, in_parts(part))
    response = {"content": [{"type": "text", "text": answer["content"]}], "stop_reason": "end_turn"}
    return {"request": {"messages": history}, "response": response}


def trl_parquet(exchanges, _folder):
    messages = messages_of(exchanges, in_parts(lambda _: {"type": "image"}))
    for each in messages[1::2]:
        each["content"] = [{"type": "text", "text": each["content"]}]
    return {"messages": messages, "images": [{"bytes": data, "path": "gone.png"} for data in pictures_of(exchanges)]}


def llava(exchanges, folder):
    names = {"user": "human", "assistant": "gpt"}
    turns = [
        {"from": names[each["role"]], "value": each["content"]}
        for each in messages_of(exchanges, partial(tagged, tag="<image>\n"))
    ]
    paths = [saved(folder, data) for data in pictures_of(exchanges)]
    return {"conversations": turns, "image": paths[0] if len(paths) == 1 else paths}


def llama_factory(exchanges, folder):
    return {
        "messages": messages_of(exchanges, tagged),
        "images": [saved(folder, data) for data in pictures_of(exchanges)],
    }


def parts_with_paths(exchanges, folder):
    return {"messages": messages_of(exchanges, in_parts(lambda data: {"type": "image", "path": saved(folder, data)}))}


def parts_with_file_urls(exchanges, folder):
    return {
        "messages": messages_of(exchanges, in_parts(lambda data: {"image": (folder / saved(folder, data)).as_uri()}))
    }


def ollama(exchanges, _folder):
    messages = messages_of(exchanges, tagged)
    for question, exchange in zip(messages[::2], exchanges, strict=True):
        question["images"] = [base64.b64encode(data).decode() for data in pictures_of([exchange])]
    return {"messages": messages}


FORMS = [
    openai_log,
    responses_log,
    anthropic_log,
    trl_parquet,
    llava,
    llama_factory,
    parts_with_paths,
    parts_with_file_urls,
    ollama,
]


@pytest.fixture(scope="module")
def qwen():
    return seeing("qwen3_5")


@pytest.fixture(scope="module")
def oracle(qwen):
    return Oracle(qwen)


@hypothesis_settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(EXCHANGES, min_size=1, max_size=3))
def test_every_form_gives_the_same_tokens_and_features(conversations):
    target = seeing("qwen3_vl")
    oracle, found = Oracle(target), []
    with tempfile.TemporaryDirectory() as scratch:
        base = settings_for(target, Path(scratch), "data.deduplicate=false")
        reader = Target(load_model(base.target, CPU), [0, 2])
        for form in FORMS:
            (folder := Path(scratch, form.__name__)).mkdir()
            records = [form(exchanges, folder) for exchanges in conversations]
            if form is trl_parquet:
                pq.write_table(pa.Table.from_pylist(records), folder / "data")
            else:
                write_jsonl(folder / "data", records)
            settings = replace(base.with_values({"data.path": str(folder / "data")}), output_dir=str(folder / "run"))
            chats = list(corpus_of(settings).kept())
            reader.vision = Vision(settings, CPU)
            found.append(([(ids.tolist(), mask.tolist()) for ids, mask in chats], features_packed(reader, chats)))
    usual = [
        [each for pieces, answer in exchanges for each in (turn("user", *pieces), turn("assistant", answer))]
        for exchanges in conversations
    ]
    theirs = np.concatenate([oracle.features(messages, [0, 2]) for messages in usual])
    for form, (tokens, features) in zip(FORMS, found, strict=True):
        assert tokens == found[0][0], form.__name__
        np.testing.assert_allclose(features, theirs, atol=3e-4, rtol=1e-3, err_msg=form.__name__)


def skipped_in(corpus):
    return "\n".join(corpus.manifest["report"]["skipped"])


@pytest.mark.parametrize(
    "record",
    [
        {"question": "What?", "answer": "Blocks.", "image": "a.png"},
        {"question": "<image>What?", "answer": "Blocks.", "image_path": "a.png"},
        {"question": "What?", "answer": "Blocks.", "images": '["a.png"]'},
        {"question": "What?", "answer": "Blocks.", "screenshot": base64.b64encode(picture(0)).decode()},
        {"prompt": [{"type": "image", "url": "a.png"}, {"type": "text", "text": "What?"}], "completion": "Blocks."},
    ],
)
def test_pairs_have_images_too(qwen, tmp_path, record):
    (tmp_path / "a.png").write_bytes(picture(0))
    first, second = prepared(qwen, tmp_path, [record, GOOD[0]], "data.deduplicate=false").kept()
    assert first[0].tolist() == second[0].tolist()


def test_the_column_of_images_can_be_named(qwen, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    record = {"q": "What?", "a": "Blocks.", "scan": "a.png"}
    ((ids, _),) = prepared(qwen, tmp_path, [record], "data.columns={prompt:q,answer:a,images:scan}").kept()
    assert len(image_ids(ids)) == 1


def test_a_tools_result_may_be_a_screenshot(qwen, oracle, tmp_path):
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [
        turn("user", "Look."),
        turn("assistant", "") | {"tool_calls": [call]},
        turn("tool", picture(0)),
        turn("assistant", "Blocks."),
    ]
    *_, (ids, _) = prepared(qwen, tmp_path, [{"messages": messages}]).kept()
    assert ImageTokens(settings_for(qwen, tmp_path)).plain(ids) == oracle.inputs(messages)["input_ids"][0].tolist()


def test_only_the_same_image_makes_a_repeat_or_the_same_held_out_question(qwen, tmp_path):
    records = [asking(picture(seed), "What?", answer="Blocks.") for seed in [*range(20), 0, 1]]
    corpus = prepared(qwen, tmp_path, records, "data.holdout=4")
    assert (corpus.manifest["report"]["repeats"], corpus.manifest["report"]["held_out"]) == (2, 4)
    held_out = {image for prompt in corpus.held_out_prompts() for image in image_ids(prompt)}
    trained = {image for ids, _ in corpus.trained() for image in image_ids(ids)}
    assert (len(held_out), len(trained), len(held_out | trained)) == (4, 16, 20)


def test_a_changed_a_restored_or_a_moved_image_never_meets_an_old_corpus(qwen, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_jsonl(data / "data.jsonl", [{"question": "What?", "answer": "It.", "image": f"{name}.png"} for name in "abc"])
    for seed, name in enumerate("ab"):
        (data / f"{name}.png").write_bytes(picture(seed))
    settings = settings_for(qwen, tmp_path, path="data/data.jsonl")
    first = corpus_of(settings)
    assert corpus_of(settings).folder == first.folder and first.manifest["report"]["kept"] == 2
    (data / "c.png").write_bytes(picture(2))
    whole = corpus_of(settings)
    assert whole.manifest["report"]["kept"] == 3
    other = shutil.copytree(data, tmp_path / "other")
    (other / "a.png").write_bytes(picture(9))
    assert corpus_of(settings_for(qwen, tmp_path, path="other/data.jsonl")).fingerprint != whole.fingerprint
    data.rename(tmp_path / "moved")
    assert corpus_of(settings_for(qwen, tmp_path, path="moved/data.jsonl")).fingerprint == whole.fingerprint
    images = ImageTokens(settings)
    assert [images.store.read(images.placed(ids)[0].key) for ids, _ in whole.kept()] == list(map(picture, range(3)))


def test_other_settings_of_the_processor_give_other_ids_and_a_lost_store_is_filled_again(qwen, tmp_path):
    target = shutil.copytree(qwen, tmp_path / "target")
    first = prepared(target, tmp_path, GOOD)
    shutil.rmtree(tmp_path / "run/corpus/images")
    assert prepared(target, tmp_path, GOOD).fingerprint == first.fingerprint
    assert len(list(tmp_path.glob("run/corpus/images/*/*"))) == 3
    config = json.loads((target / "processor_config.json").read_text())
    config["image_processor"]["image_mean"] = [0.4] * 3
    (target / "processor_config.json").write_text(json.dumps(config))
    second = prepared(target, tmp_path, GOOD)
    assert second.tokens == first.tokens and second.fingerprint != first.fingerprint


def test_the_corpus_and_the_store_hold_no_copy_of_a_file(qwen, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.png")
    prepared(qwen, tmp_path, [{"question": "What?", "answer": "Noise.", "image": "a.png"}])
    assert sum(file.stat().st_size for file in tmp_path.glob("run/**/*") if file.is_file()) < 10_000


def with_path(path):
    return {"question": "<image>What?", "answer": "It.", "image": path}


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (with_path("gone.png"), "an image is missing"),
        (with_path("a\0.png"), "an image is missing"),
        (with_path("folder"), "an image is missing"),
        (with_path("../secret.png"), "outside data.image_root"),
        (with_path("link.png"), "outside data.image_root"),
        (with_path("/no/such/secret.png"), "outside data.image_root"),
        (with_path("http://127.0.0.1:9/a.png?key=secret"), "data.fetch_images=false"),
        ({"question": "What?", "answer": "It.", "imageUrl": "http://127.0.0.1:9/a.jpg?w=3"}, "data.fetch_images=false"),
        (with_path(["a.png", "a.png"]), "has no place in the text"),
        (with_path("data:image/png;base64,A"), "is damaged"),
        (asking(b"%!PS-Adobe-3.0 EPSF-3.0\n", answer="It."), "is damaged"),
        (asking(picture(0)[:-40], answer="It."), "is damaged"),
        (asking(picture(0, kind="JPEG")[:-200], answer="It."), "is damaged"),
        (asking(bomb(8200), answer="It."), "more than 67,108,864 pixels"),
        (asking(picture(0, (1000, 2)), answer="It."), "refused by the target's processor"),
        (asking(picture(0), "What is <|image_pad|>?", answer="It."), "the target's own token for an image"),
        (asking(f"{MARK}0123456789abcdef", answer="It."), "U+FDD0"),
        (asking(*[picture(0, (256, 256))] * 16, answer="It."), "leave no room"),
        ({"messages": [turn("user", "Draw."), turn("assistant", picture(0))]}, "part of an answer"),
        ({"prompt": [{"type": "image"}], "completion": "It."}, "an image is missing"),
        ({"prompt": [{"type": "input_image", "file_id": "file-1"}], "completion": "It."}, "an image is missing"),
        ({"prompt": [{"type": "input_audio"}], "completion": "It."}, "audio or video"),
        (with_path("a.png") | {"video": "a.mp4"}, "audio or video"),
        ({"input_ids": [4, 6, 6, 5, 20], "loss_mask": [0, 0, 0, 0, 1]}, "hold an image's tokens"),
    ],
)
def test_a_bad_image_skips_its_record_with_a_count_and_the_first_place(qwen, tmp_path, record, reason):
    (folder := tmp_path / "data/folder").mkdir(parents=True)
    (folder.parent / "a.png").write_bytes(picture(0))
    (tmp_path / "secret.png").write_bytes(picture(0))
    (folder.parent / "link.png").symlink_to(tmp_path / "secret.png")
    corpus = prepared(qwen, folder.parent, [GOOD[0], record, record, *GOOD[1:]])
    (line,) = corpus.manifest["report"]["skipped"]
    assert line.startswith("2 records: ") and reason in line and "data.jsonl, line 2" in line
    assert corpus.manifest["report"]["kept"] == 3 and "key=secret" not in line


@pytest.mark.parametrize(("name", "path"), [("\u00e9.png", "e\u0301.png"), ("e\u0301.png", "\u00e9.png")])
def test_a_path_finds_its_file_however_its_accents_are_spelled(qwen, tmp_path, name, path):
    (tmp_path / name).write_bytes(picture(0))
    assert prepared(qwen, tmp_path, [with_path(path)]).manifest["report"]["kept"] == 1


def test_the_root_of_images_can_be_set(qwen, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "a.png").write_bytes(picture(0))
    records = [with_path("a.png"), with_path(str(tmp_path / "a.png"))]
    corpus = prepared(qwen, tmp_path / "data", records, f"data.image_root={tmp_path}", "data.deduplicate=false")
    assert corpus.manifest["report"]["kept"] == 2


def test_a_record_cannot_name_another_root_without_knowing_the_image(qwen, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "secret.png").write_bytes(picture(7))
    part = {"type": "image", "path": "secret.png", "dflash_root": str(tmp_path)}
    corpus = prepared(qwen, tmp_path / "data", [*GOOD, {"prompt": [part], "completion": "It."}])
    assert corpus.manifest["report"]["kept"] == 3 and len(list(tmp_path.glob("data/run/corpus/images/*/*"))) == 3


@pytest.mark.parametrize("answer", ["It.", None])
def test_the_run_stops_if_most_records_are_lost(qwen, tmp_path, answer):
    write_jsonl(
        tmp_path / "data.jsonl", [asking("Hi", answer=answer), *[with_path("gone.png") | {"answer": answer}] * 2]
    )
    with pytest.raises(UserError, match=r"(?s)loses 2 of 3 records because of their images.*data.image_root"):
        api.train(settings_for(qwen, tmp_path))
    assert not (tmp_path / "run/answers.jsonl").exists()


def test_a_target_of_text_says_so(tiny_target, tmp_path):
    texts = [asking(f"Hi {number}", answer="Hello.") for number in range(3)]
    assert "reads only text" in skipped_in(prepared(tiny_target, tmp_path, [*texts, GOOD[0]]))
    assert not (tmp_path / "run/corpus/images").exists()
    with pytest.raises(UserError, match=r"(?s)loses 3 of 4 records.*target.name=.* reads only text"):
        prepared(tiny_target, tmp_path, [texts[0], *GOOD])


def test_the_limit_on_length_never_cuts_through_an_image(qwen, tmp_path):
    second = [turn("user", picture(1, (256, 256))), turn("assistant", "More.")]
    ((ids, mask),) = prepared(
        seeing("qwen3_vl"), tmp_path, [{"messages": GOOD[0]["messages"] + second}], "data.max_length=90"
    ).kept()
    assert len(image_ids(ids)) == 1 and mask[-1]


@given(st.lists(st.integers(-3, 2), max_size=12), st.integers(0, 14))
@hypothesis_settings(derandomize=True, deadline=None)
def test_a_cut_moves_back_to_the_last_place_that_divides_no_image(ids, end):
    places = [place for place in range(end + 1) if all(each >= 0 for each in set(ids[:place]) & set(ids[place:]))]
    assert end_between_images(ids, end) == places[-1]


def test_a_picture_is_turned_upright_and_put_on_white():
    exif, encoded = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGBA", (30, 10), (0, 0, 0, 0)).save(encoded, "PNG", exif=exif)
    assert decode(encoded.getvalue()).size == (10, 30)
    assert decode(encoded.getvalue()).getpixel((0, 0)) == (255, 255, 255)


@contextmanager
def file_server(folder):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_an_address_is_asked_only_with_the_key_and_only_once(qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "a.png").write_bytes(picture(9))
    with file_server(tmp_path) as (url, asked):
        records = [*GOOD, with_path(f"{url}/a.png"), with_path(f"{url}/gone.png")]
        assert prepared(qwen, tmp_path, records).manifest["report"]["kept"] == 3 and not asked
        for length in (500, 600):
            corpus = prepared(qwen, tmp_path, records, "data.fetch_images=true", f"data.max_length={length}")
            assert corpus.manifest["report"]["kept"] == 4 and "its host answered 404" in skipped_in(corpus)
        assert sorted(asked) == ["/a.png", "/gone.png"]


def test_a_stored_corpus_of_format_2_opens_with_its_images(qwen, tmp_path):
    folder = ROOT / "tests/fixtures/corpus_v2"
    (corpus,) = (Corpus(file.parent) for file in folder.glob("*/manifest.json"))
    corpus.verify()
    images = ImageTokens(settings_for(qwen, tmp_path, f"data.cache_dir={folder}"))
    assert corpus.manifest["format_version"] == 2 and images.store == ImageStore(folder / "images")
    assert [images.picture(each.key).size for ids, _ in corpus.kept() for each in images.placed(ids)] == [(96, 64)]
