"""Our exports in SGLang on a GPU, started by the command that we print. SGLANG_PYTHON is SGLang's own Python."""

import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from chatter import assert_counts_as_we_do, counting_every_token, evaluate, make_chatterer, overfit, printed
from real_vllm import ON_GPU

pytestmark = [
    pytest.mark.engines,
    pytest.mark.sglang,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not ON_GPU, reason="SGLang drafts only on a GPU"),
]
# A small cache and few CUDA graphs, so that it starts soon and beside other servers.
ARGUMENTS = [
    *("--max-total-tokens=8192", "--max-running-requests=4", "--cuda-graph-max-bs-decode=4"),
    *("--disable-prefill-cuda-graph", "--disable-flashinfer-autotune", "--sampling-backend=pytorch"),
]
DRAFTERS = {
    "dflash2": ("drafter.kind=dflash2", "drafter.causal=false", "drafter.full_layers=0"),  # as recipe=auto
    "dflash": ("drafter.full_layers=1",),  # as the 27B recipe: a causal sliding layer, and a full one
}


@contextmanager
def sglang(words, log):
    assert words[:3] == ["python", "-m", "sglang.launch_server"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    python, url = Path(os.environ["SGLANG_PYTHON"]), f"http://127.0.0.1:{port}"
    command = [python, *words[1:], *ARGUMENTS, "--host=127.0.0.1", f"--port={port}"]
    # It compiles kernels as it starts, with the ninja that is installed beside it.
    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        while not is_healthy(url):
            assert process.poll() is None, log.read_text()
            time.sleep(0.5)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang") / "chatter"
    return make_chatterer(folder, "llama", hidden_size=256, intermediate_size=256, num_attention_heads=4)


@pytest.mark.parametrize("kind", DRAFTERS)
def test_sglang_counts_as_we_do_and_is_timed(kind, target, tmp_path):
    with counting_every_token():
        run = overfit(target, kind, *DRAFTERS[kind])
        (command,) = printed((run / "train.log").read_text(), "SGLang")
        with sglang(shlex.split(command), tmp_path / "sglang.log") as url:
            found = evaluate(run, f"evaluate.url={url}")
    assert_counts_as_we_do(found, 7)
    assert [(each["engine"], len(each["loads"])) for each in found.servers] == [("SGLang", 1)]
