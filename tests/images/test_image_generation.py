"""Answers to prompts with images, and their scores, against transformers and against real decoding."""

import json
import shutil
from collections import deque
from dataclasses import replace

import pytest
import torch
from families import CPU
from plain_kernels import attention, delta_rule
from regenerating import answer_file, completion, serving
from seeing import SEEING, Oracle, asking, corpus_of, data_url, picture, seeing, settings_for, turn
from tiny import ROOT, read_jsonl, write_jsonl

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.data.generated import journal_of
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation.decoding import decode_plainly, decode_speculatively
from dflash_ddp.evaluation.scoring import Scorer, as_sample, score_cases, states_from_target
from dflash_ddp.evaluation.suites import Case, Turn, evaluation_suites
from dflash_ddp.generation.batches import Capacity, ContinuousBatch, PaddedBatch, Request
from dflash_ddp.generation.fused_layers import fuse_layers
from dflash_ddp.generation.regeneration import regenerate
from dflash_ddp.generation.servers import serve_arguments
from dflash_ddp.images.marks import image_ids
from dflash_ddp.target import kernels
from dflash_ddp.target.loading import load_model, vocabulary_of
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.vision import Vision

PROMPTS = [
    asking(picture(0, (160, 64)), "What is this?"),
    asking("Only words."),
    asking("Compare", picture(1, (64, 128)), "with", picture(2)),
    asking(picture(3, (160, 64)), "What is this?"),
    asking("More words."),
]


def prompts_for(settings, folder):
    path = write_jsonl(folder / "prompts.jsonl", PROMPTS)
    (suite,) = evaluation_suites(settings.with_values({"evaluate.path": str(path), "evaluate.prompts": 9}))
    return [case.prompt for case in suite.cases]


@pytest.mark.parametrize("family", SEEING)
def test_each_kind_of_batch_answers_as_transformers_does(family, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "attention", attention)
    monkeypatch.setattr(kernels, "delta_rule", delta_rule)
    settings, oracle = settings_for(seeing(family), tmp_path), Oracle(seeing(family))
    prompts, expected = prompts_for(settings, tmp_path), [oracle.greedy(each["messages"], 10) for each in PROMPTS]
    assert expected[0] != expected[3]
    for kind in ("continuous", "padded", *["fused"] * (family != "gemma4")):
        model, vision = load_model(settings.target, CPU), Vision(settings, CPU)
        if kind == "fused":
            fuse_layers(model.get_decoder(), in_fp8=False, compiled=False)
        if kind == "padded":
            batch = PaddedBatch(model, 3, Sampler(), [2], vision)
        else:
            batch = ContinuousBatch(model, Capacity(3, 2000), Sampler(), [2], vision)
        requests = [Request(prompt, 10) for prompt in prompts]
        waiting, ended = deque(requests), []
        while len(ended) < len(requests):
            ended += batch.advance(waiting)
        assert [request.answer for request in requests] == expected, kind


@pytest.mark.parametrize("family", SEEING)
def test_exact_acceptance_equals_real_speculative_decoding(family, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_ddp.core.loops.LEAST_REPEATED", 10**9)
    settings = settings_for(seeing(family), tmp_path)
    model, vision, facts = load_model(settings.target, CPU), Vision(settings, CPU), load_facts(settings.target)
    head = model.get_output_embeddings().weight
    pair = head[head.any(1)][1:3]
    head.zero_()
    head[40:44] = torch.cat([pair, -pair])  # With four tokens to choose from, a random drafter is often right.
    torch.manual_seed(0)
    keys = DrafterSettings(kind="dflash", layers=2, block_size=5, target_layer_ids=[0, 2])
    drafter, vocabulary = Drafter(DrafterSpec.for_target(keys, facts, 3)), vocabulary_of(model, facts)
    for weight in drafter.parameters():
        weight.data = weight * 4 + torch.randn_like(weight) / 50 if weight.ndim == 2 else weight.data
    cases, expected = [], []
    for number, prompt in enumerate(prompts_for(settings, tmp_path)):
        answer = decode_speculatively(model, drafter, vocabulary, prompt, 40, [], Sampler(), vision)
        assert answer.tokens == decode_plainly(model, prompt, 40, [], Sampler(), vision).tokens
        cases.append(Case(number, None, prompt, turns=[Turn(prompt, answer.tokens)]))
        expected.append([[answer.rounds]])
    scorer = Scorer(drafter, vocabulary, Sampler(), [4])
    fill = states_from_target(scorer, settings.target, model, [as_sample(case.turns[0]) for case in cases], vision)
    assert score_cases(settings, scorer, cases, fill) == expected
    assert len({gained for ((rounds,),) in expected for gained in rounds}) > 1


def answering(target, folder, *keys):
    keys = (
        f"regenerate.out={folder / 'out/answers.jsonl'}",
        "regenerate.temperature=0",
        "regenerate.max_new_tokens=8",
        *keys,
    )
    return settings_for(target, folder, "regenerate.engine=transformers", *keys)


def test_a_file_of_answers_keeps_paths_and_inline_images_and_notices_a_changed_one(tmp_path):
    target = seeing("qwen3_vl")
    (tmp_path / "a.png").write_bytes(picture(0))
    two_turns = {"messages": [turn("user", picture(1), "First?"), turn("user", picture(2), "Second?")]}
    write_jsonl(tmp_path / "data.jsonl", [{"question": "What?", "image_path": "a.png"}, two_turns, asking("Hi")])
    regenerate(answering(target, tmp_path))
    by_path, inline, _ = read_jsonl(tmp_path / "out/answers.jsonl")
    assert by_path["messages"][0]["content"][0]["path"] == "a.png" and "image_path" not in by_path
    assert inline["messages"][::2] == two_turns["messages"]
    oracle = Oracle(target)
    assert inline["dflash_generated"][1]["token_ids"] == oracle.greedy(inline["messages"][:3], 8)

    elsewhere = settings_for(target, tmp_path, f"output_dir={tmp_path / 'other'}", path="out/answers.jsonl")
    (ids, mask), *_ = corpus_of(elsewhere).kept()
    assert ids[mask].tolist() == oracle.greedy(asking(picture(0), "What?")["messages"], 8) and ids.min() < 0
    (tmp_path / "a.png").write_bytes(picture(5))
    assert "has changed since the target answered" in corpus_of(elsewhere).manifest["report"]["skipped"][0]
    with pytest.raises(UserError, match=r"was begun from other data: the first difference is at .*line 1"):
        regenerate(answering(target, tmp_path))


def test_answers_that_were_begun_without_images_go_on_without_them(tmp_path):
    settings, out = answering(seeing("qwen3_vl"), tmp_path), tmp_path / "out/answers.jsonl"
    write_jsonl(tmp_path / "data.jsonl", PROMPTS[1:2])
    regenerate(settings)
    header, *entries = read_jsonl(journal_of(out))
    del header["skips_images"], header["settings"]["data.max_pixels"]
    write_jsonl(journal_of(out), [header | {"format": 3}, *entries])
    write_jsonl(tmp_path / "data.jsonl", PROMPTS)
    for _ in range(2):
        regenerate(settings)
        assert [row["messages"][:1] for row in read_jsonl(out)] == [PROMPTS[1]["messages"], PROMPTS[4]["messages"]]


def test_a_stored_file_of_format_4_goes_on_and_opens_with_its_images(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/answers_v4", tmp_path / "stored")
    with serving(lambda body: completion("More.")) as server:
        assert len(answer_file(folder / "prompts.jsonl", folder / "answers.jsonl", url=server.url)) == 3
    assert len(server.bodies) == 1
    settings = settings_for(seeing("qwen3_5"), folder, f"data.image_root={folder}", path="answers.jsonl")
    first, second, third = (image_ids(ids) for ids, _ in corpus_of(settings).kept())
    assert first == third != second and len(first) == len(second) == 1


def test_a_server_gets_images_inline_and_its_ids_count_only_for_our_prompt(tmp_path):
    target = seeing("qwen3_5")
    oracle = Oracle(target)

    def script(body):
        status, reply = completion("Blocks.")
        prompt = oracle.inputs(body["messages"], prompt=True)["input_ids"][0].tolist()
        reply["prompt_token_ids"] = prompt[: -1 if "Compare" in str(body) else None]
        reply["choices"][0]["token_ids"] = [50, 2]
        return status, reply

    write_jsonl(tmp_path / "data.jsonl", PROMPTS)
    with serving(script) as server:
        regenerate(answering(target, tmp_path, f"regenerate.url={server.url}", "regenerate.concurrency=1"))
    assert [body["messages"] for body in server.bodies] == [each["messages"] for each in PROMPTS]
    has_ids = ["dflash_generated" in row for row in read_jsonl(tmp_path / "out/answers.jsonl")]
    assert has_ids == [True, True, False, True, True]


def test_a_server_of_an_unnamed_model_gets_images_and_one_that_takes_none_stops_the_job(tmp_path):
    write_jsonl(tmp_path / "data.jsonl", PROMPTS)
    with serving(lambda body: (400, {}) if "image_url" in str(body) else completion("Hi.")) as server:
        settings = answering("a-model", tmp_path, f"regenerate.url={server.url}")
        with pytest.raises(UserError, match="answers no conversation that has images"):
            regenerate(replace(settings, target=replace(settings.target, name=str(tmp_path / "none"))))
    assert data_url(picture(0, (160, 64))) in json.dumps(server.bodies)


def test_our_vllm_loads_the_tower_only_for_images(tmp_path):
    settings = settings_for(seeing("qwen3_5"), tmp_path, "data.max_pixels=8192")
    assert "--language-model-only" in serve_arguments(settings, None, has_tools=False)
    arguments = serve_arguments(settings, None, has_tools=False, has_images=True)
    assert "--language-model-only" not in arguments and "openai" in arguments
    assert json.loads(arguments[arguments.index("--mm-processor-kwargs") + 1])["size"]["longest_edge"] == 8192
