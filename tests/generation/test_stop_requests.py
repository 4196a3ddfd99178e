"""The stop command, against jobs that generate in this process and so have no watchdog thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import lines_in, settings_from, train_here, until
from regenerating import asked, echo, echoed, numbered_prompts, words_in

from dflash_ddp import api
from dflash_ddp.core.console import console
from dflash_ddp.core.errors import Stopped
from dflash_ddp.distributed.stop_requests import ask_to_stop
from dflash_ddp.generation.regeneration import regenerate


def stopped_after(answers, command, settings, out, watched=None):
    """Run the command, and ask it to stop once it has written so many answers."""

    def stop():
        until(lambda: lines_in(watched or out) >= answers, "the first answers", 120)
        ask_to_stop(settings.run_dir)

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(stop)
        with pytest.raises(Stopped, match=f"Stopped by request. The answers in {out} are kept"):
            command(settings)
        asking.result()


@pytest.mark.parametrize("command", [regenerate, api.train], ids=["regenerate", "train"])
def test_a_job_stops_while_a_server_is_silent_and_then_goes_on_where_it_was(command, small, server, tmp_path, capsys):
    released, out = threading.Event(), tmp_path / "answers.jsonl"
    server.script = lambda body: echo(body) if asked(body) != "q5" or released.wait(120) else (400, {})
    keys = (*small, f"data.path={numbered_prompts(tmp_path, 12)}", f"regenerate.out={out}", "train.steps=1")
    keys += (f"regenerate.url={server.url}", "regenerate.concurrency=1", f"output_dir={tmp_path}/run")
    with console():  # The asking thread may speak before or after the job has given the logger back.
        stopped_after(5, command, settings_from(*keys), out)
    assert words_in(out) == echoed(5) and "The job has ended" in capsys.readouterr().out
    released.set()
    server.bodies.clear()
    command(settings_from(*keys))
    assert words_in(out) == echoed(12) and len(server.bodies) == 7


def test_train_stops_while_it_generates_through_transformers(small, tmp_path):
    keys = (*small, f"data.path={numbered_prompts(tmp_path, 2000)}", "regenerate.batch_size=1")
    settings = settings_from(*keys, "regenerate.max_new_tokens=16", f"output_dir={tmp_path}/run")
    first_segment = tmp_path / "run/answers.jsonl.segments/0.jsonl"
    stopped_after(2, api.train, settings, settings.run_dir.answers, first_segment)
    assert len(words_in(first_segment)) >= 2 and not words_in(settings.run_dir.answers)


def test_regenerate_does_not_keep_train_out_of_its_output_dir(small, server, tmp_path):
    def train_meanwhile(body):
        train_here(tmp_path / "run", *small, "train.steps=1")
        return echo(body)

    server.script = train_meanwhile
    keys = (
        *small,
        f"data.path={numbered_prompts(tmp_path, 1)}",
        f"regenerate.url={server.url}",
        "regenerate.retries=0",
    )
    regenerate(settings_from(*keys, f"regenerate.out={tmp_path}/answers.jsonl", f"output_dir={tmp_path}/run"))
    assert (tmp_path / "run/drafter").is_dir()


def test_an_output_dir_that_cannot_be_written_does_not_keep_regenerate_from_working(small, server, tmp_path, said):
    prompts = numbered_prompts(tmp_path, 1)
    keys = (*small, f"data.path={prompts}", f"regenerate.url={server.url}", f"output_dir={prompts}/run")
    regenerate(settings_from(*keys, f"regenerate.out={tmp_path}/answers.jsonl"))
    assert words_in(tmp_path / "answers.jsonl") == echoed(1) and "Only a signal can stop" in said.text
