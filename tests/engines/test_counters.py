"""evaluate.url and evaluate.baseline_url, against stand-ins for the engines on loopback."""

import json
import re
import shutil
import threading
from types import SimpleNamespace

import pytest
from engine_stand_ins import engine
from evaluating import evaluate as evaluate_run
from evaluating import kept_ids
from harness import train_here
from tiny import ROOT, write_jsonl

from dflash_ddp.config.sections import EvaluateSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines import counters
from dflash_ddp.evaluation.speedup import _timed
from dflash_ddp.reporting.evaluations import read_result
from dflash_ddp.reporting.result_tables import recommendation, server_tables

ENGINES = ["vllm", "sglang", "llamacpp"]
KEYS = "evaluate.prompts=4", "evaluate.max_new_tokens=24", "evaluate.drafts=[1]", "evaluate.concurrency=[]"


@pytest.fixture(scope="module")
def evaluated(small, tmp_path_factory):
    """Its drafter has learnt nothing, so it keeps no draft."""
    run = train_here(tmp_path_factory.mktemp("evaluated") / "run", *small, "train.steps=1", *KEYS)
    assert json.loads((run / "evaluation.json").read_text())["acceptance_length"] < 1.02
    return run


@pytest.fixture
def run(evaluated, tmp_path):
    return shutil.copytree(evaluated, tmp_path / "run")


def evaluate(run, *keys):
    return evaluate_run(run, *KEYS, *keys)


def pretend_that_we_counted(run, place=-1, **counts):
    (path,) = run.glob("evaluations/*.json")
    kept = json.loads(path.read_text())
    kept["by_drafts"][place] |= counts
    path.write_text(json.dumps(kept))


@pytest.fixture
def timed(run, monkeypatch):
    """Evaluates with a vLLM whose every answer takes so many seconds."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(counters, "time", clock)

    def with_server(seconds, drafts, *keys, **server):
        def tick():
            clock.now += seconds

        with engine("vllm", run, drafts, tick=tick, **server) as (url, _):
            key = "url" if drafts else "baseline_url"
            return evaluate(run, f"evaluate.{key}={url}", "evaluate.concurrency=[1]", *keys)

    return with_server


@pytest.mark.parametrize("name", ENGINES)
def test_the_servers_own_count_stands_beside_ours_and_the_target_is_not_loaded_again(name, run, monkeypatch):
    monkeypatch.setattr("dflash_ddp.evaluation.evaluators.load_model", None)  # The server may hold the GPU.
    with engine(name, run) as (url, asked):
        found = evaluate(run, f"evaluate.url={url}/v1")
    assert found.served == {"engine": name, "acceptance_length": 1, "rounds": 92, "drafts": 3, "mismatch": None}
    assert found.servers[0]["same_answers"] == 1 and len(list(run.glob("evaluations/*.json"))) == 1
    neutral = {"mirostat": 0, "samplers": ["temperature", "top_k", "top_p"]}
    if name != "llamacpp":
        neutral = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    sent = asked[-1][1].get("sampling_params", asked[-1][1])
    assert sent.items() >= (neutral | {"temperature": 0, "top_p": 1, "min_p": 0}).items()
    assert f"Served by {name}: 1.00" in (run / "drafter/README.md").read_text()


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize(
    ("server", "noticed"),
    [(dict(drafts=7), "drafts 7 tokens a round"), (dict(accepts=1), "100% of its rounds keep draft 1")],
)
def test_a_server_that_holds_another_drafter_is_noticed_and_not_credited(name, server, noticed, run, capsys):
    with engine(name, run, **server) as (url, _):
        found = evaluate(run, f"evaluate.url={url}", "evaluate.concurrency=[1]")
    assert noticed in found.served["mismatch"] and "does not seem to hold this drafter" in capsys.readouterr().out
    assert "Served by" not in (run / "drafter/README.md").read_text() and not found.servers[0]["loads"]


@pytest.mark.parametrize(("share", "warned"), [(0.0, False), (0.05, True)])
def test_a_shortfall_that_chance_could_explain_is_told_but_credited(share, warned, run, capsys):
    pretend_that_we_counted(run, by_position=[share, 0, 0])
    with engine("vllm", run) as (url, _):
        assert not evaluate(run, f"evaluate.url={url}").served["mismatch"]
    assert ("accepts fewer drafts than we do" in capsys.readouterr().out) == warned


def test_a_number_of_drafts_that_was_not_scored_is_scored_for_the_server_and_stays(run):
    with engine("vllm", run, drafts=2) as (url, _):
        found = evaluate(run, f"evaluate.url={url}")
    assert [each["drafts"] for each in found.by_drafts] == [1, 2, 3] and not found.served["mismatch"]
    assert evaluate(run).servers == found.servers


@pytest.mark.parametrize(
    ("key", "server", "said"),
    [
        *(("url", dict(name=name, drafts=0), "not speculating") for name in ENGINES),
        *(("baseline_url", dict(name=name), "is speculating") for name in ENGINES),
        ("url", dict(name="other"), "neither vLLM nor SGLang"),
        ("baseline_url", dict(name="vllm", status=401), "evaluate.baseline_url=.*OPENAI_API_KEY"),
    ],
)
def test_a_server_of_the_wrong_sort_says_why_before_any_work(key, server, said, run, monkeypatch):
    monkeypatch.setattr("dflash_ddp.evaluation.command.kept_evaluation", None)
    with engine(run=run, **server) as (url, _), pytest.raises(UserError, match=said):
        evaluate(run, f"evaluate.{key}={url}")


@pytest.mark.parametrize(("seconds", "recommended"), [({0: 6, 1: 3, 3: 4}, 1), ({3: 4, 1: 3, 0: 2}, 0)])
def test_servers_timed_one_after_another_give_the_speedup_and_the_setting(seconds, recommended, timed, capsys):
    for drafts, taken in seconds.items():
        found = timed(taken, drafts)
    for server in found.servers:
        (load,), taken = server["loads"], seconds[server["drafts"]]
        assert (load["requests"], load["tokens_per_second"], load["latency_seconds"]) == (8, 24 / taken, taken)
    for each in found.speedups:  # It accepts nothing, so a round costs what a token does.
        assert (each["speedup"], 1 / each["break_even"]) == pytest.approx([seconds[0] / seconds[each["drafts"]]] * 2)
    assert [each["num_speculative_tokens"] for each in found.recommended] == [recommended] and len(found.speedups) == 2
    last_words = capsys.readouterr().out.rpartition("Wrote ")[2]
    assert ("Serve it with vLLM" in last_words) == bool(recommended)
    assert '"num_speculative_tokens": 1' in last_words
    assert ("serve without this drafter" in last_words) == (not recommended)


@pytest.mark.parametrize(
    ("server", "keys", "variant", "is_credited"),
    [
        (dict(accepts=1, verifies=1), [], "adaptive verification", True),
        (dict(accepts=1, verifies=3), [], "", False),  # It checks the later drafts, and keeps none.
        (dict(accepts=1, verifies=2), ["evaluate.variant=mine"], "mine", False),
        (dict(accepts=0, verifies=1), [], "adaptive verification", False),
        (dict(accepts=1), ["evaluate.variant=mine"], "mine", True),  # An engine that does not count what it checks.
        (dict(accepts=0), ["evaluate.variant=mine"], "mine", False),
    ],
)
def test_a_server_that_checks_fewer_drafts_is_timed_unless_those_are_anothers(
    server, keys, variant, is_credited, run, timed
):
    pretend_that_we_counted(run, by_position=[0.95, 0.8, 0.7], position_errors=[0.01] * 3, rounds=1000)
    (entry,) = timed(1, 3, *keys, **server).servers
    assert (entry["variant"], entry["mismatch"] is None, len(entry["loads"])) == (variant, is_credited, is_credited)


def test_variants_are_kept_side_by_side_and_the_advice_names_the_fastest(run, timed, capsys):
    timed(6, 0), timed(4, 3), timed(2, 3, "evaluate.variant=fp8")
    found = timed(3, 3, verifies=1)
    speedups = {each["variant"]: each["speedup"] for each in found.speedups}
    assert speedups == pytest.approx({"": 1.5, "fp8": 3, "adaptive verification": 2})
    assert "replaces an earlier timing" not in capsys.readouterr().out
    card = (run / "drafter/README.md").read_text()
    assert "num_speculative_tokens=3 and fp8, for a speedup of 3.00x" in card
    assert re.search(r"3 with fp8 +12.0 ", card)
    timed(8, 3, "evaluate.variant=fp8")
    said = capsys.readouterr().out
    assert "3.0 tokens/s replaces an earlier timing of 12.0" in said and "and adaptive verification, for" in said


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_each_suite_has_the_servers_count_beside_ours(name, run, tmp_path):
    (tmp_path / "suites").mkdir()
    write_jsonl(tmp_path / "suites/gsm8k.jsonl", [{"question": "Two and two?"}])
    keys = "evaluate.suites=[gsm8k]", f"evaluate.suite_dir={tmp_path / 'suites'}", "evaluate.max_new_tokens=13"
    keys += (f"evaluate.path={write_jsonl(tmp_path / 'own.jsonl', [{'prompt': 'Name a tree.'}])}", "evaluate.decoded=0")
    shutil.rmtree(run / "evaluations")
    (run / "evaluation.json").unlink()
    ours = {each["name"]: each["by_drafts"][0] for each in evaluate(run, *keys).suites}
    pretend_that_we_counted(run, place=0, by_position=[1 / 3])
    files = [json.loads(path.read_text()) for path in run.glob("evaluations/answers/*.json")]
    accepts = {tuple(each["conversations"][0][0]["prompt"]): int(each["suite"] == "gsm8k") for each in files}
    with engine(name, run, drafts=1, accepts=accepts) as (url, _):
        found = evaluate(run, *keys, f"evaluate.url={url}")
    counted = {each["name"]: each["acceptance_length"] for each in found.servers[0]["suites"]}
    assert counted == {suite: 2 if suite == "gsm8k" else 1 for suite in ours} and len(ours) == 2
    assert found.served["acceptance_length"] == 24 / 18
    difference = re.escape(f"{2 / ours['gsm8k']['acceptance_length'] - 1:+.1%}")
    assert re.search(rf" gsm8k +2.00 .* {difference}\n", (run / "drafter/README.md").read_text())


def test_the_load_holds_until_the_last_timed_answer_and_what_holds_it_is_not_timed(run, monkeypatch):
    prompts = [counters.Prompt(prompt, 24) for turns in kept_ids(run) for prompt, _ in turns]
    full_length, is_held = [], threading.Event()

    def complete(_, prompt):
        """The first timed request ends only once a request beyond the four timed ones has been sent."""
        full_length.extend([prompt] * (prompt.most == 24))
        if prompt.most == 24 and prompt is full_length[0] and len(full_length) == 1:
            assert is_held.wait(60)
        elif len(full_length) > 4:
            is_held.set()
            return counters.Reply([0] * 1000, 1.0, {})
        return counters.Reply([0] * 10, 2.0, {})

    monkeypatch.setattr(counters.Server, "_complete", complete)
    monkeypatch.setattr("dflash_ddp.evaluation.speedup.WARM_UP_TOKENS", [8])
    with engine("vllm", run) as (url, _), counters.server_at(EvaluateSettings(url=url), "url") as server:
        load = _timed(server, prompts, concurrency=2, per_client=2)
    assert (load["requests"], load["tokens_per_second"], load["latency_seconds"]) == (4, 10, 2)


@pytest.mark.parametrize(
    ("fixture", "suite", "setting"),
    [("evaluation_2_served", "all", "=3, for"), ("evaluation_4", "held_out", "=3 and fp8, for")],
)
def test_the_timings_of_every_format_open(fixture, suite, setting):
    path = ROOT / "tests/fixtures" / fixture / "evaluation.json"
    stored, result = json.loads(path.read_text()), read_result(path)
    counts, speeds = server_tables(result)
    rates = {f"{load['tokens_per_second']:,.1f}" for server in stored["servers"] for load in server["loads"]}
    assert counts.rows[0][:4] == ["vLLM", "3", suite, "1.00"] and {row[3] for row in speeds.rows} == rates
    assert setting in recommendation(result["recommended"][0])


def test_a_baseline_that_was_timed_under_a_falling_load_is_not_set_against_a_steady_one(run):
    (path,) = run.glob("evaluations/*.json")
    old = json.loads((ROOT / "tests/fixtures/evaluation_2_served/evaluation.json").read_text())
    timings = {name: old[name] for name in ("servers", "speedups", "recommended")} | {"format_version": 3}
    path.write_text(json.dumps(json.loads(path.read_text()) | timings))
    with engine("vllm", run, drafts=1) as (url, _):
        found = evaluate(run, f"evaluate.url={url}", "evaluate.concurrency=[1,2]", "evaluate.requests_per_client=2")
    assert [(each["drafts"], each["concurrency"]) for each in found.speedups] == [(3, 1), (3, 2), (1, 1)]
