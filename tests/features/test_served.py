"""Hidden states from a stand-in for vLLM, which misbehaves on request."""

import json
from contextlib import ExitStack, closing
from itertools import count

import numpy as np
import pytest
import torch
from families import FAMILIES, build, conversations, features_alone, reference, save, saved
from harness import assert_same_run, column, settings_from, train_here, until
from mock_states import states_server
from regenerating import numbered_prompts
from tiny import make_target

from dflash_ddp import api
from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines import client
from dflash_ddp.features.host_states import ReadAhead, states_of
from dflash_ddp.features.served import PROBE, ServedStates

LAYERS, IDS = [1, 3, 4], [2, 4, 5]  # of a family's five layers
RUN_IDS = [2, 4, 6]  # what the tiny run needs
CHAT = conversations([30])


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(client, "LONGEST_PAUSE_S", 0.05)


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as servers:
        folders = (tmp_path / f"states{number}" for number in count())
        yield lambda target=None, ids=IDS, **options: servers.enter_context(
            states_server(target or saved("qwen3").name, ids, next(folders), **options)
        )


def opened(*servers, target=None, layers=LAYERS, **keys):
    values = {"target.name": target or servers[0].name, "features.url": [each.url for each in servers]}
    settings = Settings().with_values(values | {f"features.{name}": value for name, value in keys.items()})
    return closing(ServedStates(settings, layers, "test"))


def assert_right(states, family="qwen3", layers=LAYERS):
    ours = states_of(states, layers, torch.zeros(64), CHAT[0][0]).flatten(1)
    torch.testing.assert_close(ours, features_alone(reference(saved(family)), CHAT, layers), atol=1e-4, rtol=1e-3)


def is_real(body):
    return body["prompt"] != PROBE.tolist()


def first_real(fault):
    seen = count()
    return lambda body: fault if is_real(body) and next(seen) == 0 else None


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_transformers_states_with_the_final_norm_applied(serve, family):
    server = serve(saved(family).name)
    with opened(server) as states:
        assert_right(states, family)
        assert states.notes == [] == server.files


def test_a_server_with_more_layers_serves_any_of_them(serve):
    with opened(serve(ids=[1, 2, 3, 4, 5]), layers=[2, 4]) as states:
        assert_right(states, layers=[2, 4])


@pytest.mark.parametrize(
    "fault", ["slow", "locked", "short", "other tokens", "nan", "-inf", "missing", "cut", "dead", 503]
)
def test_a_bad_reply_is_asked_again_and_leaves_no_file(serve, fault, said):
    server = serve(fault=first_real(fault))
    with opened(server, timeout_s=3 if fault in ("slow", "locked") else 60) as states:
        assert_right(states)
        assert len(list(filter(is_real, server.asked))) == 2 and f"{server.url}/v1/completions is left out" in said.text
    server.released.set()  # The file of the request that was given up comes only now.
    until(lambda: not server.files, "the files to go")


@pytest.mark.parametrize(
    ("fault", "cause"), [("nan", "NaN"), ("short", r"\[29, 3, 64\] for 30"), ("missing", "No such")]
)
def test_a_reply_that_stays_bad_names_the_server_and_the_cause(serve, fault, cause):
    server = serve(fault=lambda body: (is_real(body) and fault) or None)
    with opened(server, retries=2) as states, pytest.raises(UserError, match=f"3 tries.*{server.url}.*{cause}"):
        assert_right(states)
    assert server.files == []


def test_requests_are_spread_and_a_dead_server_is_passed_over(serve):
    first, second = serve(), serve()
    with opened(first, second) as states:
        for _ in range(4):
            assert_right(states)
        assert [sum(map(is_real, each.asked)) for each in (first, second)] == [2, 2]
        first.fault = lambda _: "dead"
        for _ in range(4):
            assert_right(states)
        assert [sum(map(is_real, each.asked)) for each in (first, second)] == [3, 6]


@pytest.mark.parametrize("same", [True, False])
def test_a_server_that_was_started_again_is_checked_again(serve, same):
    server = serve()
    with opened(server) as states:
        server.stop()
        serve(server.name if same else saved("qwen2").name, port=server.server_port)
        if same:
            return assert_right(states)
        with pytest.raises(UserError, match="does not serve"):
            assert_right(states)


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"target": "qwen2"}, r"does not serve target\.name.* nats"),
        ({"ids": [2, 3, 4], "record": False}, "its last layer id is not 5"),
        ({"ids": [2, 3, 5]}, r"recorded as \[2, 3, 5\].*ids=\[2, 4, 5\]"),
        ({"ids": [2, 5], "record": False}, r"gives 2 layers\. .*ids=\[2, 4, 5\]"),
        ({"fault": lambda _: "plain"}, "names no file"),
        ({"fault": lambda _: "dead"}, "supplies no hidden states"),
        ({"fault": lambda _: 401}, "not with Bearer <OPENAI_API_KEY>.*\nSet OPENAI_API_KEY"),
    ],
)
def test_a_wrong_server_is_refused_at_once(serve, options, refusal, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    server = serve(**options | {"target": saved(options.get("target", "qwen3")).name})
    with pytest.raises(UserError, match=refusal):
        opened(server, target=saved("qwen3").name)


def test_layers_without_a_record_are_said_to_be_unverified(serve):
    with opened(serve(record=False)) as states:
        assert len(states.notes) == 1 and "unverified" in states.notes[0]


def test_a_file_that_is_not_a_replys_is_never_removed(serve, tmp_path):
    (victim := tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(UserError, match="supplies no"):
        opened(serve(fault=lambda _: victim))
    assert victim.read_text() == "mine"


def test_only_this_ranks_own_leftovers_are_removed(serve):
    server = serve()
    for owner in ("test", "other"):
        (server.folder / f"cmpl-dflash-{owner}-earlier.safetensors").touch()
    with opened(server) as states:
        assert_right(states)
        assert server.files == ["cmpl-dflash-other-earlier.safetensors"]


def test_a_conversation_that_fills_the_context_leaves_room_for_the_servers_token(serve, tmp_path):
    server = serve(save(build("qwen3", max_position_embeddings=30), tmp_path / "model").name)
    with opened(server) as states:
        found = states_of(states, LAYERS, torch.zeros(64), np.arange(30))
    assert len(server.asked[-1]["prompt"]) == 29 and found[:29].all() and not found[29].any()


@pytest.mark.parametrize("keys", [(), ("train.loss=topk_kl", "train.initialization=target", "train.replay=2")])
def test_a_run_has_the_streamed_runs_losses_and_evaluation(serve, small, tiny_target, tmp_path, keys, monkeypatch):
    keys, server = (*small, *keys, "train.steps=8", "evaluate.prompts=3", "train.lr=1e-2"), serve(tiny_target, RUN_IDS)
    streamed = train_here(tmp_path / "streamed", *keys)
    monkeypatch.setattr("dflash_ddp.target.loading._read", None)
    served = train_here(tmp_path / "served", *keys, f"features.url={server.url}")
    assert column(served, "loss") == pytest.approx(column(streamed, "loss"), abs=1e-3)
    ours, theirs = (json.loads((each / "evaluation.json").read_text()) for each in (served, streamed))
    assert (ours["rounds"], ours["by_position"]) == (theirs["rounds"], theirs["by_position"])
    assert ours["tokens_per_second"] is ours["identical"] is None and server.files == []
    assert "the exact count" in (served / "drafter/README.md").read_text()
    assert api.evaluate(api.load_settings(f"output_dir={served}", "evaluate.prompts=2")).prompts == 2


def test_requests_run_ahead_by_a_bounded_number_of_rows(serve, small, tiny_target, tmp_path, monkeypatch):
    server, begun, ahead, start = serve(tiny_target, RUN_IDS), [], [], ReadAhead.start
    monkeypatch.setattr("dflash_ddp.stages.records.RunPlan.row", lambda plan, b: begun.append(b) or plan.corpus.row(0))

    def starting(source, batch, buffer):
        ahead.append(max(each.place for each in begun) - batch.place)
        start(source, batch, buffer)

    monkeypatch.setattr(ReadAhead, "start", starting)
    train_here(tmp_path / "run", *small, f"features.url={server.url}", "features.rows_ahead=3", "validation.every=0")
    assert set(ahead[:-2]) == {2}


@pytest.fixture(scope="module")
def unbroken_served(small, tiny_target, tmp_path_factory):
    """A run of ten steps from a server that never fails, and the number of requests that it made."""
    folder = tmp_path_factory.mktemp("served")
    with states_server(tiny_target, RUN_IDS, folder / "states") as server:
        return train_here(folder / "run", *small, "train.steps=10", f"features.url={server.url}"), len(server.asked)


@pytest.mark.parametrize("fault", ["dead", "slow"])
def test_when_the_server_is_lost_the_run_saves_and_resumes_as_if_unbroken(
    serve, small, tiny_target, tmp_path, unbroken_served, fault
):
    unbroken, requests = unbroken_served
    server = serve(tiny_target, RUN_IDS)
    server.fault = lambda _: fault if len(server.asked) > 0.6 * requests else None
    keys = (*small, "train.steps=10", f"features.url={server.url}")
    with pytest.raises(UserError, match=rf"{server.url}.*Saved at step \d+: the same command resumes"):
        train_here(tmp_path / "run", *keys, "features.patience_s=0.2", "features.timeout_s=5")
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert checkpoint.name == f"step_{column(tmp_path / 'run', 'step')[-1]}" != "step_10"
    server.fault = lambda _: None
    resumed = train_here(tmp_path / "run", *keys, "features.patience_s=60", "features.timeout_s=60")
    assert_same_run(resumed, unbroken, 10)


def test_what_cannot_work_is_refused_before_the_data_is_prepared(serve, small, tiny_target, tmp_path):
    server = serve(tiny_target, RUN_IDS)
    for keys, refusal in [
        ([f"data.path={numbered_prompts(tmp_path, 5)}"], "no rank loads the target"),
        (["evaluate.prompts=1", "evaluate.temperature=1"], "only greedy"),
        (["drafter.target_layer_ids=[0]"], r"ids=\[1, 6\]"),
        ([f"features.path={tmp_path}"], "not both"),
        ([f"target.name={make_target(tmp_path / 'other', 'llama')}"], "does not serve"),
    ]:
        with pytest.raises(UserError, match=refusal):
            train_here(tmp_path / "run", *small, f"features.url={server.url}", *keys)
    assert not (tmp_path / "run/corpus").exists()


def test_a_server_with_too_short_a_context_is_found_before_training(serve, small, tiny_target, tmp_path):
    server = serve(tiny_target, RUN_IDS, fault=lambda body: 400 if len(body["prompt"]) > 60 else None)
    with pytest.raises(UserError, match=r"--max-model-len must be at least \d+"):
        train_here(tmp_path / "run", *small, f"features.url={server.url}")
    assert not (tmp_path / "run/config.yaml").exists()


def test_giving_one_source_replaces_the_saved_other(serve, small, tiny_target, tmp_path):
    run = train_here(tmp_path / "run", *small, f"features.url={serve(tiny_target, RUN_IDS).url}", "train.steps=1")
    assert settings_from(f"output_dir={run}", "features.path=states").features.url is None
