"""The watchdog's judgement, on a fake clock."""

import pytest

from dflash_ddp.distributed.health import BEAT_S, Health, Heartbeat

TIMEOUT_S = 300
IDLE_S = 1800


def watch(
    seconds, *paces, frozen=(), dead=(), working=(), toiling=(), rows=(0, 0, 0), awaits=((),) * 3, node=0, step_s=BEAT_S
):
    """Return the first fault among three ranks, and when it was found. The last rank is on another node.

    `working` ranks keep entering new phases, and `toiling` ranks show effort within one phase.
    """
    health = Health(TIMEOUT_S, node, lambda pid: pid not in dead, IDLE_S)
    for beat in range(int(seconds / step_s) + 1):
        now = beat * step_s
        heartbeats = [
            Heartbeat(
                rank=rank,
                role="target",
                node=rank // 2,
                pid=rank,
                phase=f"phase {rank}",
                pace=paces[rank],
                awaits=awaits[rank],
                row=rows[rank],
                phases=beat if rank in working else 0,
                efforts=beat if rank in toiling else 0,
                clock=0 if rank in frozen else now,
            )
            for rank in range(3)
        ]
        fault = health.fault(heartbeats, now)
        if fault:
            return fault, now
    return None, None


def test_waiting_for_a_rank_that_makes_progress_or_is_in_a_slow_phase_is_no_fault():
    assert watch(4 * TIMEOUT_S, "busy", "waiting", "waiting", working=[0]) == (None, None)
    assert watch(4 * TIMEOUT_S, "waiting", "slow", "waiting") == (None, None)


@pytest.mark.parametrize("pace", ["busy", "slow", "waiting"])
def test_a_frozen_rank_is_named_after_the_timeout_and_not_those_that_it_holds_up(pace):
    fault, when = watch(2 * TIMEOUT_S, "busy", "waiting", pace, frozen=[2])
    assert fault.startswith("Rank 2 (target, phase 2) has been silent") and when == TIMEOUT_S + BEAT_S


def test_of_stuck_ranks_the_one_on_the_oldest_row_is_named():
    fault, when = watch(2 * TIMEOUT_S, "busy", "busy", "waiting", rows=(7, 5, 1))
    assert fault.startswith("Rank 1 (target, phase 1) has been stuck") and when == TIMEOUT_S + BEAT_S


def test_when_all_wait_the_oldest_link_is_named():
    fault, _ = watch(2 * TIMEOUT_S, "waiting", "waiting", "waiting", rows=(4, 9, 4))
    assert fault.startswith("Rank 0 (target, phase 0) and Rank 2 ") and "a link has stalled" in fault


def test_a_dead_process_is_named_at_once_but_only_from_its_own_node():
    fault, when = watch(10, "busy", "busy", "busy", dead=[2], node=1)
    assert fault.startswith("Rank 2 (target, phase 2) died") and when == 0
    assert watch(10, "busy", "busy", "busy", dead=[2], node=0) == (None, None)


def test_a_slow_phase_may_last_while_it_shows_effort_and_a_patient_one_without():
    fault, when = watch(2 * IDLE_S, "waiting", "slow", "slow", toiling=[1])
    assert fault.startswith("Rank 2 (target, phase 2) has done nothing") and when == IDLE_S + BEAT_S
    assert watch(2 * IDLE_S, "waiting", "slow", "patient", toiling=[1]) == (None, None)


def test_a_rank_at_work_hides_no_stall_among_ranks_that_do_not_await_it():
    fault, when = watch(2 * TIMEOUT_S, "waiting", "waiting", "patient", awaits=[(0, 1), (0, 1), ()])
    assert fault.startswith("Rank 0 (target, phase 0) and Rank 1 ") and when == TIMEOUT_S + BEAT_S


def test_a_wait_for_a_rank_that_waits_for_work_has_no_limit():
    three_days_s = 3 * 24 * 3600
    assert watch(three_days_s, "waiting", "waiting", "patient", awaits=[(0, 1), (), ()], step_s=200) == (None, None)


def test_a_pause_of_the_whole_job_counts_against_nobody():
    assert watch(50 * TIMEOUT_S, "busy", "waiting", "busy", frozen=[2], step_s=10 * TIMEOUT_S) == (None, None)
