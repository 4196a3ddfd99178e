"""A file of answers knows its target by content, and files that recorded only a name are adopted."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest
from harness import contents
from regenerating import answer_file, asked, assistant, echoed, numbered_chats, numbered_prompts, user
from safetensors.torch import load_file, save_file
from tiny import ROOT, SPECIAL, TEMPLATE, make_tokenizer

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.generation.journal_header import JournalHeader, local_author, stored_header
from dflash_ddp.generation.regeneration import answer_together

FIXTURES = ROOT / "tests/fixtures"
ADOPTED = "recorded its target only by name"


def retrain(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"][3] += 0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def set_in(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


CHANGES = {
    "its weights have changed": retrain,
    "rms_norm_eps in its config.json": lambda folder: set_in(folder / "config.json", rms_norm_eps=0.01),
    "its stop tokens": lambda folder: set_in(folder / "generation_config.json", eos_token_id=[2, 9]),
    "its tokenizer": lambda folder: make_tokenizer(special=[*SPECIAL, "<|new|>"]).save_pretrained(folder),
    "its chat template": lambda folder: make_tokenizer("Be brief. " + TEMPLATE).save_pretrained(folder),
}


@pytest.fixture
def model(tiny_target, tmp_path):
    return shutil.copytree(tiny_target, tmp_path / "model")


@pytest.fixture
def commit(tiny_target, tmp_path, monkeypatch):
    """The hub client's own cache. Calling the result makes a commit of owner/model, and moves main to it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--owner--model"
    (repository / "refs").mkdir(parents=True)

    def make(digit):
        (repository / "refs/main").write_text(digit * 40)
        return shutil.copytree(tiny_target, repository / "snapshots" / (digit * 40))

    return make


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_target_neither_continues_a_file_nor_passes_it_as_finished(model, tmp_path, server, change):
    out = tmp_path / "out/answers.jsonl"
    answer_file(numbered_prompts(tmp_path, 2), out, model, url=server.url)
    before = contents(out.parent)
    CHANGES[change](model)
    for prompts, keys in ((2, {}), (4, {"url": server.url})):
        with pytest.raises(UserError, match=f"was begun with another target.*{change}"):
            answer_file(numbered_prompts(tmp_path, prompts), out, model, **keys)
    assert contents(out.parent) == before


def test_the_same_target_goes_on_under_another_path_and_another_name(model, commit, tmp_path, server, said):
    out = tmp_path / "answers.jsonl"
    answer_file(numbered_prompts(tmp_path, 1), out, model, url=server.url)
    answer_file(numbered_prompts(tmp_path, 2), out, model.rename(tmp_path / "moved"), url=server.url)
    commit("a")
    assert answer_file(numbered_prompts(tmp_path, 3), out, "owner/model", url=server.url) == echoed(3)
    assert len(server.bodies) == 3 and ADOPTED not in said.text


def test_a_new_commit_counts_only_if_it_changes_the_target_and_the_old_one_can_be_named(commit, tmp_path):
    out, short = tmp_path / "answers.jsonl", {"max_new_tokens": 4}
    commit("a")
    answer_file(numbered_prompts(tmp_path, 1), out, "owner/model", **short)
    (commit("b") / "README.md").write_text("A better description.")
    answer_file(numbered_prompts(tmp_path, 2), out, "owner/model", **short)
    retrain(commit("c"))
    with pytest.raises(UserError, match=f"weights have changed.*target.revision={'b' * 40}"):
        answer_file(numbered_prompts(tmp_path, 3), out, "owner/model", **short)
    assert len(answer_file(numbered_prompts(tmp_path, 3), out, "owner/model", revision="b" * 40, **short)) == 3


def test_behind_a_url_no_weights_are_fetched_and_the_commit_stands_for_them(commit, tmp_path, server, monkeypatch):
    fetched, download = [], huggingface_hub.hf_hub_download

    def watched(name, file, **options):
        fetched.append(file)
        return download(name, file, **options)

    monkeypatch.setattr("dflash_ddp.target.checkpoint_files.hf_hub_download", watched)
    out = tmp_path / "answers.jsonl"
    (commit("a") / "model.safetensors").unlink()
    answer_file(numbered_prompts(tmp_path, 1), out, "owner/model", url=server.url)
    assert answer_file(numbered_prompts(tmp_path, 2), out, "owner/model", url=server.url) == echoed(2)
    (commit("b") / "model.safetensors").unlink()
    with pytest.raises(UserError, match=f"now at commit {'b' * 40}; target.revision={'a' * 40}"):
        answer_file(numbered_prompts(tmp_path, 2), out, "owner/model", url=server.url)
    assert "config.json" in fetched and not any("model" in file for file in fetched)


def test_a_run_without_the_weights_says_so_and_does_not_forget_them(model, tmp_path, server, said):
    out = tmp_path / "answers.jsonl"
    answer_file(numbered_prompts(tmp_path, 1), out, model, url=server.url)
    weights = (model / "model.safetensors").rename(tmp_path / "aside")
    assert answer_file(numbered_prompts(tmp_path, 2), out, model, url=server.url) == echoed(2)
    assert "only by its name" in said.text
    weights.rename(model / "model.safetensors")
    retrain(model)
    with pytest.raises(UserError, match="weights have changed"):
        answer_file(numbered_prompts(tmp_path, 2), out, model, url=server.url)


def test_a_rank_on_another_node_does_not_answer_with_another_copy_of_the_target(model, tiny_target):
    settings, job = Settings(), mock.Mock(rank=1, node_of=[0, 1], launch=Launch(1, 2))
    settings.target.name = str(tiny_target)
    job.gather.return_value = [False, False]
    header = JournalHeader(local_author(settings.target, None), {}, 1)
    job.broadcast.return_value = [header.to_json(), False, False, None, ["transformers", ""]]
    settings.target.name = str(model)
    retrain(model)
    with pytest.raises(UserError, match="is not the first node's: its weights have changed"):
        answer_together(job, settings)


def test_another_model_of_the_same_servers_is_refused(model, tmp_path, server):
    given = numbered_prompts(tmp_path, 1), tmp_path / "answers.jsonl", model
    answer_file(*given, url=server.url, model="base")
    with pytest.raises(UserError, match=r"regenerate\.model has changed from base to tuned"):
        answer_file(*given, url=server.url, model="tuned")


@pytest.mark.parametrize("prompts", [3, 5], ids=["finished", "half"])
def test_a_file_that_recorded_a_name_is_adopted_once_and_then_knows_the_content(
    tiny_target, tmp_path, server, said, monkeypatch, prompts
):
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES / "answers_v1", tmp_path / "stored"))
    model = shutil.copytree(tiny_target, folder / "a-model")
    given = numbered_prompts(folder, prompts), folder / "answers.jsonl"
    with pytest.raises(UserError, match="the names differ"):
        answer_file(*given, tiny_target, url=server.url)
    for name in ("./a-model", tiny_target):
        assert answer_file(*given, name, url=server.url) == echoed(prompts)
    assert said.text.count(ADOPTED) == 1 and not {"q0", "q2"} & set(map(asked, server.bodies))
    retrain(model)
    with pytest.raises(UserError, match="weights have changed"):
        answer_file(*given, model, url=server.url)


def test_a_file_that_the_earlier_auto_began_keeps_its_share_of_a_half(tmp_path, server):
    folder = shutil.copytree(FIXTURES / "answers_v1_auto", tmp_path / "stored")
    begun, given = (folder / "answers.jsonl").read_bytes(), (folder / "chats.jsonl", folder / "answers.jsonl")
    rows = answer_file(*given, url=server.url)
    assert answer_file(*given, url=server.url) == rows and given[1].read_bytes().startswith(begun)
    assert sorted(map(asked, server.bodies)) == ["q4", "q5", "q7"]
    assert rows[6] == {"messages": [user("q6"), assistant("theirs")]}
    with pytest.raises(UserError, match=r"regenerate\.share=0\.5, not 1"):
        answer_file(*given, url=server.url, share=1.0)


def test_a_share_that_the_user_gave_is_not_taken_for_an_unset_one(tmp_path, server):
    given = numbered_chats(tmp_path, 4), tmp_path / "answers.jsonl"
    answer_file(*given, url=server.url, share=0.5)
    with pytest.raises(UserError, match=r"regenerate\.share=0\.5, not 1"):
        answer_file(*given, url=server.url)


def test_a_stored_file_of_format_2_goes_on_with_its_own_target_alone(tiny_target, tmp_path, server):
    folder = shutil.copytree(FIXTURES / "answers_v2", tmp_path / "stored")
    given = folder / "prompts.jsonl", folder / "answers.jsonl"
    with pytest.raises(UserError, match="weights have changed"):
        answer_file(*given, tiny_target, url=server.url)
    assert answer_file(*given, FIXTURES / "run_v1/target", url=server.url) == echoed(4)
    assert sorted(map(asked, server.bodies)) == ["q2", "q3"]


@pytest.mark.parametrize("stored", ["answers_v1", "answers_v2"])
def test_answers_from_before_there_was_a_precision_count_as_bf16(stored):
    header = stored_header(FIXTURES / stored / "answers.jsonl", Settings().target)
    assert header.settings["regenerate.precision"] == "bf16"


@pytest.mark.parametrize("precision", ["fp8", "bf16"])
def test_a_stored_file_of_format_3_goes_on_and_warns_of_another_precision(precision, tmp_path, monkeypatch, said):
    folder = shutil.copytree(FIXTURES / "answers_v3", tmp_path / "stored")
    given = folder / "prompts.jsonl", folder / "answers.jsonl", FIXTURES / "run_v1/target"

    def echoing(settings, device, check_stop, dialogues):
        for dialogue in dialogues:
            dialogue.hear(assistant(f"re: {dialogue.question.messages[0]['content']}"))
            yield dialogue

    monkeypatch.setattr("dflash_ddp.generation.regeneration.check_fp8_is_possible", lambda _: None)
    monkeypatch.setattr("dflash_ddp.generation.replicas.answer_locally", echoing)
    assert answer_file(*given, precision=precision) == echoed(4)
    assert ("was begun with regenerate.precision=fp8" in said.text) == (precision == "bf16")
    assert stored_header(given[1], Settings().target).settings["regenerate.precision"] == "fp8"


def test_a_journal_of_a_later_format_is_left_alone(tmp_path, server):
    folder = shutil.copytree(FIXTURES / "answers_v2", tmp_path / "stored")
    journal = folder / ".answers.jsonl.journal"
    journal.write_text(journal.read_text().replace('"format": 2', '"format": 5'))
    before = contents(folder)
    with pytest.raises(UserError, match="newer dflash_ddp"):
        answer_file(folder / "prompts.jsonl", folder / "answers.jsonl", url=server.url)
    assert contents(folder) == before
