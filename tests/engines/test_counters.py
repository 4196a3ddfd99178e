"""evaluate.url and evaluate.baseline_url, against stand-ins for the engines on loopback."""

import json
import shutil
from types import SimpleNamespace

import pytest
from engine_stand_ins import engine
from evaluating import evaluate as evaluate_run
from harness import train_here

from dflash_ddp.core.errors import UserError
from dflash_ddp.engines import counters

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


@pytest.mark.parametrize("name", ENGINES)
def test_the_servers_own_count_stands_beside_ours_and_the_target_is_not_loaded_again(name, run, monkeypatch):
    monkeypatch.setattr("dflash_ddp.evaluation.together.load_model", None)  # The server may hold the GPU.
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
    (path,) = run.glob("evaluations/*.json")
    kept = json.loads(path.read_text())
    kept["by_drafts"][-1]["by_position"] = [share, 0, 0]
    path.write_text(json.dumps(kept))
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
    monkeypatch.setattr("dflash_ddp.evaluation.acceptance.kept_evaluation", None)
    with engine(run=run, **server) as (url, _), pytest.raises(UserError, match=said):
        evaluate(run, f"evaluate.{key}={url}")


@pytest.mark.parametrize(("seconds", "recommended"), [({0: 6, 1: 3, 3: 4}, 1), ({3: 4, 1: 3, 0: 2}, 0)])
def test_servers_timed_one_after_another_give_the_speedup_and_the_setting(
    seconds, recommended, run, monkeypatch, capsys
):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(counters, "time", clock)
    for drafts, taken in seconds.items():
        with engine("vllm", run, drafts, tick=lambda taken=taken: setattr(clock, "now", clock.now + taken)) as (url, _):
            found = evaluate(run, f"evaluate.{'url' if drafts else 'baseline_url'}={url}", "evaluate.concurrency=[1]")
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
