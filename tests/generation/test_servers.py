"""Against scripted servers: order, limits, faults, and the key."""

import asyncio
import json
import threading
import traceback
from collections import Counter

import pytest
from regenerating import (
    answer_file,
    asked,
    assistant,
    completion,
    dead_url,
    echo,
    echoed,
    numbered_prompts,
    serving,
    user,
)
from tiny import read_jsonl, write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.engines import client
from dflash_ddp.generation import servers
from dflash_ddp.generation.turns import Dialogue


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(client, "LONGEST_PAUSE_S", 0.01)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "answers.jsonl"


def test_order_is_kept_and_a_slow_row_bounds_how_far_the_rest_run_ahead(tmp_path, out):
    window, ran_past, filled = 2 * servers.SERVED_WINDOW, threading.Event(), threading.Event()
    overtaken = []

    def script(body):
        if asked(body) == "q0":
            overtaken.extend([filled.wait(60), ran_past.wait(0.3)])
        elif asked(body) == f"q{window - 1}":
            filled.set()
        elif asked(body) == f"q{window}":
            ran_past.set()
        return echo(body)

    with serving(script) as server:
        assert answer_file(numbered_prompts(tmp_path, 80), out, url=server.url, concurrency=2) == echoed(80)
    assert overtaken == [True, False]
    assert len(server.bodies) == 80


def test_exactly_the_asked_concurrency_is_spread_over_the_servers(tmp_path, out):
    together, active, seen = threading.Barrier(4, timeout=60), [], []

    def script(body):
        active.append(body)
        seen.append(len(active))
        together.wait()
        active.remove(body)
        return echo(body)

    with serving(script) as one, serving(script) as two:
        urls = [one.url, two.url.removesuffix("/v1")]
        assert answer_file(numbered_prompts(tmp_path, 12), out, url=urls, concurrency=4) == echoed(12)
    assert max(seen) == 4
    assert min(len(one.bodies), len(two.bodies)) >= 2


def test_a_newer_conversation_never_takes_an_older_ones_turn(monkeypatch):
    """Else the oldest, which the writer waits for, could starve. Here each arrives just as a client comes free."""
    settings, started, arrive = Settings(), [], threading.Semaphore(2)
    settings.regenerate.concurrency = 1

    async def reply(_, question, origin):
        started.append(int(origin))
        arrive.release()
        for _ in range(len(started) % 40):
            await asyncio.sleep(0)
        return assistant("done")

    def dialogues():
        for number in range(2000):
            assert arrive.acquire(timeout=60)
            yield Dialogue(Conversation([user("q")], origin=str(number)))

    monkeypatch.setattr(servers.Servers, "_reply", reply)
    assert len(list(servers.Servers(settings, []).answer(dialogues()))) == 2000
    assert started == list(range(2000))


FAULTS = {
    "429": (429, {"error": "busy"}),
    "500": (500, {"error": "crashed"}),
    "no body": (200, b""),
    "no choices": (200, {"choices": []}),
    "null content": completion(None),
    "empty content": completion(" "),
    "aborted": completion("half an ans", finish="abort"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_loses_no_row(tmp_path, out, fault):
    tries = Counter()

    def script(body):
        tries[asked(body)] += 1
        return FAULTS[fault] if tries[asked(body)] <= 2 else echo(body)

    with serving(script) as server:
        assert answer_file(numbered_prompts(tmp_path, 5), out, url=server.url, concurrency=3) == echoed(5)
    assert set(tries.values()) == {3}


def test_a_request_that_hangs_is_tried_again(tmp_path, out):
    over = threading.Event()

    def script(body):
        if len(server.bodies) == 1:
            over.wait(60)
            return completion("too late")
        return echo(body)

    with serving(script) as server:
        rows = answer_file(numbered_prompts(tmp_path, 2), out, url=server.url, concurrency=1, timeout_s=0.3)
        over.set()
    assert rows == echoed(2)


def test_retry_after_sets_the_pause(tmp_path, out, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    with serving(lambda body: (429, {}, ("Retry-After", "300")) if len(server.bodies) == 1 else echo(body)) as server:
        assert answer_file(numbered_prompts(tmp_path, 1), out, url=server.url) == echoed(1)
    assert 200 < max(pauses) <= 300


def test_a_dead_server_among_several_costs_no_row(tmp_path, out):
    with dead_url() as dead, serving() as live:
        rows = answer_file(numbered_prompts(tmp_path, 30), out, url=[dead, live.url], concurrency=4, retries=1)
    assert rows == echoed(30)


def test_an_address_where_nothing_listens_is_given_up_early(tmp_path, out):
    with dead_url() as dead, pytest.raises(UserError, match=f"in 5 tries.*{dead}"):
        answer_file(numbered_prompts(tmp_path, 1), out, url=dead, retries=1000)


def test_a_lasting_fault_stops_the_run_and_the_next_run_fills_the_gap(tmp_path, out):
    prompts = numbered_prompts(tmp_path, 6)
    with serving(lambda body: (500, {}) if asked(body) == "q3" else echo(body)) as server:
        with pytest.raises(UserError, match=r"prompts\.jsonl.* 4 in 3 tries.*HTTP 500"):
            answer_file(prompts, out, url=server.url, retries=2)
        assert read_jsonl(out) == echoed(3)
        server.script = echo
        assert answer_file(prompts, out, url=server.url) == echoed(6)


ROW_FAULTS = [
    ((400, {"message": "longer than the context"}), "longer than the context"),
    (completion(""), "empty"),
    (completion("I cannot", "content_filter"), "content_filter"),
]


@pytest.mark.parametrize(("reply", "why"), ROW_FAULTS)
def test_a_row_that_alone_is_refused_is_skipped_and_named(tmp_path, out, reply, why):
    with serving(lambda body: reply if asked(body) == "q2" else echo(body)) as server:
        rows = answer_file(numbered_prompts(tmp_path, 4), out, url=server.url)
    assert rows == [*echoed(2), echoed(4)[3]]
    [skipped] = [entry for entry in read_jsonl(tmp_path / ".answers.jsonl.journal") if "problem" in entry]
    assert why in skipped["problem"] + skipped["detail"]
    assert skipped["origin"].endswith("3")


@pytest.mark.parametrize(("reply", "why"), ROW_FAULTS)
def test_a_server_that_turns_to_refusing_everything_skips_nothing(tmp_path, out, reply, why):
    prompts = numbered_prompts(tmp_path, 4)
    with serving(lambda body: echo(body) if asked(body) == "q0" else reply) as server:
        with pytest.raises(UserError, match=why):
            answer_file(prompts, out, url=server.url)
        server.script = echo
        assert answer_file(prompts, out, url=server.url) == echoed(4)


TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


def test_a_server_without_a_tool_parser_stops_the_run_with_its_message_and_the_flag(tmp_path, out):
    rows = [{"prompt": "q0"}, {"prompt": "q1", "tools": TOOLS}, {"prompt": "q2"}]
    prompts = write_jsonl(tmp_path / "in.jsonl", rows)
    with serving(lambda body: (400, {"message": "no parser here"}) if "tools" in body else echo(body)) as server:
        with pytest.raises(UserError, match=r"(?s)line 2.*no parser here.*--tool-call-parser"):
            answer_file(prompts, out, url=server.url)
        assert read_jsonl(out) == echoed(1)
        server.script = echo
        assert [row["messages"] for row in answer_file(prompts, out, url=server.url)] == [
            row["messages"] for row in echoed(3)
        ]


def test_one_conversations_bad_tools_cost_only_that_one(tmp_path, out):
    prompts = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "q0"}, {"prompt": "q1", "tools": TOOLS}])
    with serving(lambda body: (400, {}) if body.get("tools") == TOOLS else echo(body)) as server:
        assert answer_file(prompts, out, url=server.url) == echoed(1)


def test_a_server_that_refuses_99_of_100_fails_the_run_and_the_next_run_asks_for_those(tmp_path, out):
    prompts = numbered_prompts(tmp_path, 100)

    def script(body):
        return echo(body) if asked(body) in ("q40", "Say hello.") else (400, {"message": "context is 16 tokens"})

    with serving(script) as server:
        with pytest.raises(UserError, match=r"refused 99 of 100.*context is 16 tokens"):
            answer_file(prompts, out, url=server.url)
        server.script, server.bodies = echo, []
        assert answer_file(prompts, out, url=server.url) == echoed(100)
    assert sorted(map(asked, server.bodies)) == sorted(f"q{number}" for number in range(100) if number != 40)


@pytest.mark.parametrize("finish", ["length", "max_tokens", "model_length", "repetition", None])
def test_only_a_real_end_is_stored_as_one(tmp_path, out, finish):
    with serving(lambda body: completion("It is", finish)) as server:
        [row] = answer_file(numbered_prompts(tmp_path, 1), out, url=server.url)
    assert row["messages"][1] == assistant("It is", finish_reason="length")


def test_the_timeout_covers_a_reply_that_trickles(tmp_path, out):
    over = threading.Event()

    def spaces():
        while not over.wait(0.01):
            yield b" "

    with serving(lambda body: (200, spaces())) as server:
        with pytest.raises(UserError, match=r"no reply within regenerate\.timeout_s=0\.3"):
            answer_file(numbered_prompts(tmp_path, 1), out, url=server.url, timeout_s=0.3, retries=0)
        over.set()


def test_an_error_under_http_200_is_shown(tmp_path, out):
    with serving(lambda body: (200, {"error": "quota spent"})) as server, pytest.raises(UserError, match="quota spent"):
        answer_file(numbered_prompts(tmp_path, 1), out, url=server.url, retries=0)


def test_it_works_where_an_event_loop_runs_already_as_in_a_notebook(tmp_path, out):
    async def cell():
        return answer_file(numbered_prompts(tmp_path, 2), out, url=server.url)

    with serving() as server:
        assert asyncio.run(cell()) == echoed(2)


def test_every_sampling_option_is_spelt_out(tmp_path, out):
    with serving() as server:
        keys = dict(model="served", max_new_tokens=7, temperature=0.5, top_p=0.9, thinking=False)
        answer_file(numbered_prompts(tmp_path, 1), out, url=server.url, **keys)
    [body] = server.bodies
    assert body.pop("chat_template_kwargs")["enable_thinking"] is False
    assert body.pop("return_token_ids") is True
    neutral = {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert (
        body
        == {"model": "served", "messages": [user("q0")], "max_tokens": 7, "temperature": 0.5, "top_p": 0.9} | neutral
    )
    assert server.keys == {None}


def test_transformers_serve_gets_the_fields_that_it_refuses_in_its_generation_config(tmp_path, out):
    def script(body):
        return (422, {"detail": "Unexpected fields in the request"}) if "min_p" in body else echo(body)

    with serving(script) as server:
        assert answer_file(numbered_prompts(tmp_path, 2), out, url=server.url, concurrency=1) == echoed(2)
    assert [asked(body) for body in server.bodies] == ["q0", "q0", "q1"]
    assert json.loads(server.bodies[-1]["generation_config"]) == {
        "min_p": 0,
        "repetition_penalty": 1,
        "do_sample": False,
    }


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_calls_reasoning_and_cut_answers_make_the_round_trip(tmp_path, out, field):
    def call(arguments, **more):
        return [{"type": "function", "function": {"name": "tide", "arguments": arguments}, **more}]

    tools = TOOLS
    low = {"role": "tool", "content": "low"}
    recorded = [user("Tide?"), assistant("", tool_calls=call({"day": 1})), low, assistant("Low."), user("Thanks")]
    replies = {
        "Tide?": completion(None, "tool_calls", tool_calls=call('{"day": 2}', id="theirs"), **{field: "Look it up."}),
        "low": completion("It is", "length"),
        "Thanks": completion("Welcome."),
    }
    with serving(lambda body: replies[asked(body)]) as server:
        [row] = answer_file(
            write_jsonl(tmp_path / "in.jsonl", [{"messages": recorded, "tools": tools}]), out, url=server.url
        )

    thought, low = {"reasoning_content": "Look it up."}, low | {"tool_call_id": "call00000"}
    called = assistant("", tool_calls=call({"day": 2}, id="call00000"), **thought)
    cut = assistant("It is", finish_reason="length")
    assert row == {"messages": [user("Tide?"), called, low, cut, user("Thanks"), assistant("Welcome.")], "tools": tools}
    sent = assistant("", tool_calls=call('{"day": 2}', id="call00000"), reasoning="Look it up.", **thought)
    assert server.bodies[-1]["messages"] == [user("Tide?"), sent, low, assistant("It is"), user("Thanks")]
    assert server.bodies[-1]["tools"] == tools


@pytest.mark.parametrize("status", [400, 401, 500])
def test_the_key_is_sent_and_never_written_even_when_the_server_repeats_it(tmp_path, out, monkeypatch, said, status):
    key = "made-up/" + "k3y" * 8
    monkeypatch.setenv("OPENAI_API_KEY", key + "\n")
    complaint = (status, {"error": "x" * 360 + f" Bearer {key}"})  # The key straddles the end of what is quoted.
    with serving(lambda body: complaint if asked(body) == "q1" else echo(body)) as server:
        try:
            answer_file(numbered_prompts(tmp_path, 3), out, url=server.url, retries=1)
            error = ""
        except UserError:
            error = traceback.format_exc()
    assert server.keys == {f"Bearer {key}"}
    written = error + said.text + "".join(file.read_text() for file in tmp_path.iterdir())
    assert ("xxx Bearer" if status != 400 else "xxx") in written  # A skipped row's note is cut shorter still.
    assert "k3y" not in written


def test_a_bad_address_or_key_is_refused_without_repeating_it(tmp_path, out, monkeypatch):
    prompts = numbered_prompts(tmp_path, 1)
    with serving() as server:
        secret = [server.url.replace("//", "//me:k3y@"), server.url + "?key=k3y"]
        for url in [*secret, server.url.removeprefix("http://"), "", [], 8000]:
            with pytest.raises(UserError, match=r"regenerate\.url") as caught:
                answer_file(prompts, out, url=url)
            assert "k3y" not in str(caught.value)
        monkeypatch.setenv("OPENAI_API_KEY", "k3y\nk3y")
        with pytest.raises(UserError, match="OPENAI_API_KEY") as caught:
            answer_file(prompts, out, url=server.url)
        assert "k3y" not in str(caught.value)
    assert not server.bodies and not out.exists()


def test_text_stays_text(tmp_path, out):
    text = "é\u2028${oc.env:HOME} {{ 1 }} \x1b[2J \U0001f30a"
    with serving() as server:
        answer_file(write_jsonl(tmp_path / "in.jsonl", [{"prompt": text}]), out, url=server.url)
    [line] = out.read_text().splitlines()
    assert json.loads(line) == {"messages": [user(text), assistant(f"re: {text}")]}
