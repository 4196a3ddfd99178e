"""Log lines, and the sign of life between them."""

import logging

from dflash_ddp.core.console import SignOfLife, console, log, speak


def test_no_silence_lasts_fifteen_seconds_and_none_is_broken_needlessly(capsys, monkeypatch):
    now = 0
    spoken_at = []
    sign = SignOfLife(clock=lambda: now)
    with console():
        monkeypatch.setattr(log, "handlers", [*log.handlers, sign])
        for now in range(100):
            speak(now < 70)
            if now in (10, 20, 30):
                log.info("Progress")
            sign.tick()
            spoken_at += [(now, line) for line in capsys.readouterr().out.splitlines()]
        monkeypatch.undo()
    assert [when for when, _ in spoken_at] == [10, 20, 30, 42, 54, 66, 78, 90]
    assert spoken_at[3][1] == "Still working after 0:00:42."


def test_a_calling_programs_own_handler_gets_the_lines_in_place_of_standard_output(capsys, monkeypatch):
    theirs = logging.handlers.BufferingHandler(9)
    monkeypatch.setattr(log, "handlers", [theirs])
    with console():
        log.info("Hello")
    assert [each.msg for each in theirs.buffer] == ["Hello"] and not capsys.readouterr().out
    assert log.handlers == [theirs]
