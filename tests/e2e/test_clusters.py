"""Jobs over two nodes that share nothing but a disk and a cable."""

import re
import sys
import time

import pytest
from cluster import CABLE, two_hosts
from harness import Launched, assert_close_runs, column, startup, the_error, train_here
from long_data import CHUNKED, mixed_chats
from tiny import ROOT, run

NAMED = {"GLOO_SOCKET_IFNAME": CABLE}


@pytest.fixture
def cluster(tmp_path):
    with two_hosts(tmp_path) as found:
        yield found


@pytest.mark.parametrize("late_s", [0, pytest.param(130, marks=pytest.mark.long)])
def test_a_node_waits_for_a_late_head_and_hidden_states_stay_in_their_nodes(late_s, cluster, small, tmp_path):
    keys = *small, *CHUNKED, f"data.path={mixed_chats(tmp_path / 'chats.jsonl')}", "train.rows_per_step=2"
    folder, split = tmp_path / "run", ("topology.drafters=2", "evaluate.prompts=2", "evaluate.max_new_tokens=4")
    with cluster.launch(1, folder, *keys, *split, **NAMED) as second:
        second.until(lambda: "for the head node" in second.output, "it to wait")
        time.sleep(late_s)  # torchrun alone gives up after a minute or two.
        output = cluster.launch(0, folder, *keys, *split, **NAMED).finish()
        second.finish()
    assert [(rank["node"], rank["role"]) for rank in startup(folder)] == [
        (node, role) for node in (0, 1) for role in ("drafter", "target")
    ]
    assert "2 checked" in output and "cross between nodes" not in output and (folder / "evaluation.json").exists()
    assert_close_runs(folder, train_here(tmp_path / "alone", *keys), 10)


def test_a_name_that_resolves_to_loopback_is_told_the_variable_and_no_node_restarts(cluster, small, tmp_path):
    with cluster.launch(0, tmp_path / "run", *small, NPROC="1") as first:
        outputs = cluster.launch(1, tmp_path / "run", *small, NPROC="1").finish(fails=True), first.finish(fails=True)
    assert all("Set GLOO_SOCKET_IFNAME" in the_error(output) for output in outputs)
    assert "".join(outputs).count("Starting dflash_ddp") == 1


@pytest.mark.long
def test_a_cut_link_ends_both_nodes_and_loses_no_checkpoint(cluster, small, tmp_path):
    folder, keys = tmp_path / "run", (*small, "train.steps=100000", "checkpoint.every=5", "distributed.timeout_s=10")
    first, second = (cluster.launch(node, folder, *keys, NPROC="1", MAX_RESTARTS="0", **NAMED) for node in (0, 1))
    with first, second:
        first.until((folder / "checkpoints/step_5").exists, "a checkpoint")
        cluster.cut()
        assert re.search(r"Rank 1 \(target, .*silent.*cut off", the_error(first.finish(fails=True)))
        assert "lost contact with torchrun on the first node" in the_error(second.finish(fails=True))
    steps = len(column(folder, "step")) + 2
    assert column(train_here(folder, f"train.steps={steps}"), "step") == list(range(1, steps + 1))


def test_a_head_that_never_comes_is_named(cluster, small, tmp_path):
    output = cluster.launch(1, tmp_path / "run", *small, WAIT_S="2").finish(fails=True)
    assert "nothing answered at HEAD=10.77.0.1:29400" in the_error(output)


def test_the_check_tries_a_cluster_and_names_what_is_wrong_with_each_remedy(cluster, small, tmp_path):
    keys = *small, "topology.drafters=2", "distributed.timeout_s=20"
    (tmp_path / "file").touch()
    caches = [[f"compile.cache_dir={tmp_path}/{name}", f"data.cache_dir={tmp_path}/{name}s"] for name in ("ok", "file")]
    first, second = (cluster.launch(n, tmp_path / "run", *keys, *caches[n], COMMAND="check", **NAMED) for n in (0, 1))
    with first, second:
        output = first.finish(fails=True)
        assert "2 of the checks failed" in the_error(second.finish(fails=True))
    print(output)
    assert re.findall(r"^(ok|WARN|FAIL) +(.*?):", output, re.MULTILINE) == [
        *[("ok", "Host memory")] * 2,
        ("FAIL", "Compile cache"),
        *(("ok", topic) for topic in ("output_dir", "Locks", "Disk space", "Disk speed")),
        ("FAIL", "data.cache_dir"),
        *(("ok", topic) for topic in ("Links within nodes", "All-reduce")),
    ]
    assert re.search(r"Node 1: node1 \(resolves to loopback\), .*torch .*GLOO_SOCKET_IFNAME=cable", output)
    assert "Set compile.cache_dir" in output and "all nodes mount" in output and not any((tmp_path / "run").iterdir())


def test_the_check_passes_on_one_healthy_process(small, tmp_path):
    assert run("check", *small, f"output_dir={tmp_path}", f"compile.cache_dir={tmp_path}").endswith(
        "No check failed.\n"
    )


@pytest.mark.gpu
def test_the_check_passes_on_eight_nccl_ranks(small, tmp_path):
    line, env = [ROOT / "launch/node.sh"], {"COMMAND": "check", "NPROC": "8", "PYTHON": sys.executable}
    output = Launched(
        tmp_path / "run", *small, "device=cuda", "distributed.share_gpu=true", line=line, env=env
    ).finish()
    print(output)
    assert "7 work" in output and "3 drafters sum" in output and "No check failed" in output


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adamw", "normuon"])
def test_sharded_nccl_ranks_train_in_chunks_and_resume_on_fewer(optimizer, small, tmp_path):
    keys = *small, *CHUNKED, f"data.path={mixed_chats(tmp_path / 'chats.jsonl')}", "device=cuda", "checkpoint.every=3"
    keys += "distributed.share_gpu=true", "compile.enabled=true", f"compile.cache_dir={tmp_path}/cache"
    folder, keys = tmp_path / "run", (*keys, f"train.optimizer={optimizer}")
    print(Launched(folder, *keys, ranks=8, probe={"die_saving": 6}).finish(fails=True))
    drafter, target = (startup(folder)[rank] for rank in (0, 3))
    print(startup(folder))
    assert (
        drafter["compile_started"] < target["compile_finished"]
        and target["compile_started"] < drafter["compile_finished"]
    )
    assert "Resuming from step" in Launched(folder, *keys, "topology.drafters=2", ranks=3, probe={}).finish()
    Launched(tmp_path / "alone", *keys, ranks=1, probe={}).finish()
    print(column(folder, "loss"), column(tmp_path / "alone", "loss"))
    assert column(folder, "loss") == pytest.approx(column(tmp_path / "alone", "loss"), rel=1e-2)
    assert column(folder, "recompiles") == [0] * 10
    assert [rank["cache_misses"] for rank in startup(folder) + startup(tmp_path / "alone")] == [0] * 4
