"""A real vLLM: its answers against a plain greedy loop, and its count of a scaled target's drafts."""

import json
import re
import shlex
import string
import subprocess
from contextlib import nullcontext, suppress

import httpx
import psutil
import pytest
import torch
from chat_templates import FAMILIES
from chatter import assert_counts_as_we_do, counting_every_token, evaluate, make_chatterer, overfit, printed, vllm
from drafters import with_the_targets_scales
from greedy import TURNS, data, greedy_rows
from harness import SMALL, Launched, all_end, lines_in
from preparing import answers_in, sequences_of
from real_templates import TEMPLATES, agent_trace, tokenizer_for
from real_vllm import (
    ARGUMENTS,
    DEVICE,
    ENVIRONMENT,
    FLOAT32,
    FOR_DRAFTING,
    FOR_FLOAT32,
    ON_GPU,
    PROGRAMS,
    SHAPES,
    USUAL_DTYPE,
    make_shaped,
    use,
)
from regenerating import answer_file, assistant, user, words_in
from tiny import make_target, make_tokenizer, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.templates.chat_template import as_served
from dflash_ddp.engines.endpoints import client_options
from dflash_ddp.engines.launcher import vllm_server
from dflash_ddp.generation import servers
from dflash_ddp.generation.regeneration import regenerate

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"day": 1}}, "id": "call00000"}
LINES = {
    "Sky?": "<think>Hm.</think>Blue.<|im_end|>",
    "Tide?": '<think>Ask.</think><tool_call>\n{"name": "tide", "arguments": {"day": 1}}\n</tool_call><|im_end|>',
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    use(monkeypatch, ENVIRONMENT)


def keep_to_ascii(folder):
    """vLLM holds back half a character."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), make_tokenizer()
    said = tokenizer.encode(string.ascii_letters + string.digits)
    model.lm_head.weight.data[[token for token in range(model.vocab_size) if token not in said]] = 0
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its generation_config would change every answer."""
    folder = make_target(tmp_path_factory.mktemp("target"), "llama", num_hidden_layers=2, max_position_embeddings=256)
    keep_to_ascii(folder)
    opinions = {"temperature": 5.0, "repetition_penalty": 5.0, "presence_penalty": 2.0, "frequency_penalty": 2.0}
    (folder / "generation_config.json").write_text(json.dumps(opinions | {"do_sample": True, "eos_token_id": 2}))
    return folder


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    """A target that has learnt LINES by heart, and the questions that get them."""
    folder = make_target(tmp_path_factory.mktemp("rehearsed"), num_hidden_layers=2, initializer_range=0.02)
    tokenizer, model = make_tokenizer(FAMILIES["qwen"][0]), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(200):
        for question, line in LINES.items():
            tools = TOOLS if question == "Tide?" else None
            prompt = tokenizer.apply_chat_template([user(question)], as_served(tools), add_generation_prompt=True)[
                "input_ids"
            ]
            ids = torch.tensor([prompt + tokenizer.encode(line)])
            model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    rows = [{"prompt": "Sky?"}, {"prompt": "Tide?", "tools": TOOLS}]
    return folder, write_jsonl(tmp_path_factory.mktemp("questions") / "in.jsonl", rows)


def through_vllm(arguments):
    return f"device={DEVICE}", "regenerate.engine=vllm", f"regenerate.vllm_args={json.dumps(arguments)}"


def answered(prompts, out, target, arguments, limit):
    """By a server that is started for it."""
    keys = f"target.name={target}", f"data.path={prompts}", f"regenerate.out={out}", f"output_dir={out}.run"
    keys += f"regenerate.max_new_tokens={limit}", "regenerate.temperature=0", "data.holdout=0"
    regenerate(api.load_settings("recipe=smollm2", *keys, *through_vllm(arguments)))
    return words_in(out)


@torch.no_grad()
def assert_greedy_but_for_rounding(rows, target, turns, limit):
    """bf16 may take the second of two close tokens. A token at random is over two deviations below the best."""
    model, tokenizer, losses = AutoModelForCausalLM.from_pretrained(target), make_tokenizer(), []
    assert [[turn["content"] for turn in row["messages"][::2]] for row in rows] == turns
    for messages in (row["messages"] for row in rows):
        for place in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:place], add_generation_prompt=True)["input_ids"]
            answer = tokenizer.encode(messages[place]["content"])
            assert len(answer) == limit
            logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits[0, -limit:]
            deviation = logits[logits != 0].std()
            losses.append((logits.amax(-1) - logits[range(limit), answer]) / deviation)
    print(f"mean loss {torch.cat(losses).mean():.4f} deviations")
    assert torch.cat(losses).mean() < 0.03


def engine_cores(job):
    cores = []
    for each in psutil.Process(job.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            cores += [each] * each.name().startswith("VLLM::EngineCor")
    return cores


def test_the_answers_are_a_plain_loops_and_are_cut_at_the_context(tmp_path, target, monkeypatch):
    use(monkeypatch, FOR_FLOAT32)
    turns = [*TURNS, ["x" * 232], ["x" * 300]]
    rows = answered(data(tmp_path, turns), tmp_path / "out.jsonl", target, [*ARGUMENTS, *FLOAT32], 12)
    assert rows == greedy_rows(target, TURNS, 12, [2]) + greedy_rows(target, turns[-2:-1], 5, [2])


@pytest.mark.parametrize("shape", SHAPES)
def test_our_server_starts_and_answers_for_a_target_that_is_not_dense(tmp_path, shape):
    target = make_shaped(tmp_path / "target", shape)
    keep_to_ascii(target)
    rows = answered(data(tmp_path), tmp_path / "out.jsonl", target, ARGUMENTS, 12)
    assert_greedy_but_for_rounding(rows, target, TURNS, 12)


def test_a_server_that_we_are_given_applies_none_of_the_models_penalties(tmp_path, target, monkeypatch):
    use(monkeypatch, FOR_FLOAT32)
    with vllm_server([str(target), *FLOAT32, *ARGUMENTS], tmp_path / "log", 600) as url:
        rows = answer_file(data(tmp_path), tmp_path / "out.jsonl", target, url=url, max_new_tokens=12)
        assert rows == greedy_rows(target, TURNS, 12, [2])
        with_tools = write_jsonl(tmp_path / "tools.jsonl", [{"prompt": "Tide?", "tools": TOOLS}])
        with pytest.raises(UserError, match=r"(?s)tool choice requires.*Start vLLM with --enable-auto-tool-choice"):
            answer_file(with_tools, tmp_path / "none.jsonl", target, url=url, max_new_tokens=12)


def test_reasoning_and_calls_are_parsed_as_without_vllm(tmp_path, rehearsed):
    target, prompts = rehearsed
    rows = answered(prompts, tmp_path / "vllm.jsonl", target, ARGUMENTS, 99)
    said = [assistant("Blue.", reasoning_content="Hm."), assistant("", reasoning_content="Ask.", tool_calls=[CALL])]
    assert [row["messages"][1] for row in rows] == said
    answer_file(prompts, tmp_path / "local.jsonl", target, engine="transformers", max_new_tokens=99)
    assert read_jsonl(tmp_path / "vllm.jsonl") == read_jsonl(tmp_path / "local.jsonl")  # The generated ids too.


@pytest.mark.parametrize(
    ("content_format", "names"),
    [
        ("auto", ["qwen3", "qwen3_6", "glm4_7", "nemotron_3_nano", "llama3_1", "mistral_medium_3_5"]),
        ("string", ["gemma4_v10"]),  # Given a list of parts, it adds a blank after the system prompt.
    ],
)
def test_each_answer_is_trained_behind_the_ids_that_vllm_reports(tmp_path, content_format, names):
    tokenizer, row = tokenizer_for(*names), agent_trace(rounds=2, steps=2, thinks=True)
    row["tools"].append({"function": {"parameters": {"type": "object", "properties": {}}, "name": "moon", "x": 1}})
    row["tools"][-1]["function"]["description"] = "Its fields are in another order."
    sizes = dict(num_hidden_layers=1, vocab_size=512, max_position_embeddings=4096)
    tokenizer.save_pretrained(folder := make_target(tmp_path / "target", **sizes))
    wire = json.loads(json.dumps(row["messages"]).replace("reasoning_content", "reasoning"))
    for call in (call for turn in wire for call in turn.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    turns = [place for place, turn in enumerate(wire) if turn["role"] == "assistant"]
    more = ["--trust-request-chat-template", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    more.append(f"--chat-template-content-format={content_format}")
    with vllm_server([str(folder), *USUAL_DTYPE, *ARGUMENTS, *more], tmp_path / "log", 600) as url:
        for name in names:
            tokenizer.chat_template, variables = TEMPLATES[name], {"enable_thinking": True}
            sequences, _ = sequences_of(tokenizer, [row | {"chat_template_kwargs": variables}])
            for place, (ours, _) in zip(turns, answers_in(sequences), strict=True):
                body = {"messages": wire[:place], "tools": row["tools"], "chat_template_kwargs": variables}
                body |= {"chat_template": TEMPLATES[name], "max_tokens": 1, "return_token_ids": True}
                with httpx.Client(timeout=120, **client_options(url)) as client:
                    reply = client.post(f"{url}/v1/chat/completions", json=body)
                assert reply.json()["prompt_token_ids"] == ours, (name, place)


def test_vllm_knows_every_parser_that_we_may_name():
    listing = "from vllm import reasoning as r, tool_parsers as t; print(*r.ReasoningParserManager.list_registered(), "
    listing += "'|', *t.ToolParserManager.list_registered())"
    output = subprocess.run([PROGRAMS / "python", "-c", listing], capture_output=True, text=True, check=True).stdout
    reasoning, calls = (set(part.split()) for part in output.splitlines()[-1].split("|"))
    assert {*servers._REASONING_PARSERS.values(), "qwen3", "deepseek_r1"} <= reasoning
    assert set(servers._CALL_PARSERS.values()) <= calls


def test_one_command_survives_a_servers_death_and_leaves_nothing_behind_when_killed(tmp_path, target):
    turns, run = [[f"Question {number}?"] for number in range(400)], tmp_path / "run"
    keys = [
        *SMALL,
        *through_vllm(ARGUMENTS),
        "distributed.share_gpu=true",
        f"target.name={target}",
        f"data.path={data(tmp_path, turns)}",
        "drafter.target_layer_ids=[0]",
    ]
    keys += ["regenerate.max_new_tokens=12", "regenerate.vllm_concurrency=1", "evaluate.prompts=2"]
    answers = run / "answers.jsonl"
    with Launched(run, *keys) as job:
        job.until(lambda: lines_in(answers) >= 4, "answers")
        first = engine_cores(job)
        assert len(first) == 2
        first[0].kill()
        before = lines_in(answers)
        job.until(lambda: set(engine_cores(job)) - set(first) and lines_in(answers) >= before + 20, "more answers")
        for process in [*job.children(), job.process]:
            process.kill()
        all_end(job.seen)
    assert lines_in(answers) < len(turns)
    assert re.search(r"Resuming after \d+ of 400", Launched(run, *keys).finish(limit_s=600))
    if ON_GPU:
        assert_greedy_but_for_rounding(words_in(answers), target, turns, 12)
    else:
        assert words_in(answers) == greedy_rows(target, turns, 12, [2])
    assert (run / "evaluation.json").exists()


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    scales = dict(embedding_multiplier=12.0, logits_scaling=2.0, attention_multiplier=0.125)
    return make_chatterer(tmp_path_factory.mktemp("scaled") / "chatter", "granite", hidden_size=288, **scales)


@pytest.mark.parametrize(
    ("kind", "release"), [("dflash", "this"), ("dflash2", "this"), ("dspark", "this"), ("dflash", "earlier")]
)
def test_vllm_counts_as_we_do_for_a_target_that_scales_its_embedding(kind, release, granite, tmp_path, monkeypatch):
    use(monkeypatch, FOR_DRAFTING)
    keys = [f"drafter.kind={kind}", "drafter.causal=false", "drafter.full_layers=0"]
    if kind == "dspark":
        keys += ["train.loss=dspark", "train.steps=130"]
    if release == "earlier":  # With the scaled embedding it learns more slowly.
        keys += ["train.steps=200"]
    with counting_every_token():
        with with_the_targets_scales() if release == "earlier" else nullcontext():
            run = overfit(granite, f"{kind}_{release}", *keys)
        (command,) = printed((run / "train.log").read_text(), "vLLM")
        with vllm(shlex.split(command), tmp_path / "vllm.log") as url:
            assert_counts_as_we_do(evaluate(run, f"evaluate.url={url}"), 7 + (kind == "dspark"))
