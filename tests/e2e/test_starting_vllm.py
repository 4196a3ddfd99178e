"""How our own vLLM servers start: their socket, their environment, their weights, and our patience."""

import asyncio
import json
import multiprocessing
import os
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest
from harness import until

from dflash_ddp.cli import command
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.process_state import environment_restored, users_environment
from dflash_ddp.engines import launcher
from dflash_ddp.engines.endpoints import chat_endpoint, client_options
from dflash_ddp.engines.launcher import vllm_server

# It answers any GET with the route, its process id and its environment. Its first argument is Python to run before.
VLLM = """
import http.server, json, os, socketserver, subprocess, sys, time
status = 200
exec(sys.argv[2])
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"route": self.path, "pid": os.getpid(), "variables": dict(os.environ)}).encode())
    def log_message(self, *_):
        pass
socketserver.UnixStreamServer(sys.argv[sys.argv.index("--uds") + 1], Handler).serve_forever()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """The command is a link on PATH, to an environment that is not on it."""
    (tmp_path / "its bin").mkdir()
    (tmp_path / "its bin/vllm").write_text(f"#!{sys.executable} -S\n{VLLM}")
    (tmp_path / "its bin/vllm").chmod(0o755)
    (tmp_path / "vllm").symlink_to("its bin/vllm")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(launcher, "_kernels_are_being_built", lambda: False)  # Other tests may run ninja.
    return lambda code="", *more, patience_s=300: vllm_server([code, *more], tmp_path / "log", patience_s)


def get(url):
    with httpx.Client(**client_options(url)) as client:
        return client.get(url).json()


@pytest.mark.parametrize("is_long", [False, True])
def test_a_server_listens_only_in_a_private_folder_and_past_any_proxy(start, monkeypatch, tmp_path, is_long):
    async def get_later(url):
        async with httpx.AsyncClient(**client_options(url)) as client:
            return (await client.get(url)).json()

    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:1")
    with tempfile.TemporaryDirectory(prefix="A b" + "c" * 100 * is_long, dir="/tmp") as temporary:
        monkeypatch.setattr(tempfile, "tempdir", temporary)
        with start() as url:
            path = Path(httpx.URL(url).path)
            assert path.is_socket() and stat.S_IMODE(path.parent.stat().st_mode) == 0o700
            assert not psutil.Process(get(url)["pid"]).net_connections("inet")
            for given in (url, f"unix:{path}", f"unix://{path}/v1/"):
                assert get(chat_endpoint(given, "a.url"))["route"] == "/v1/chat/completions"
            assert asyncio.run(get_later(f"{url}/metrics?a=1"))["route"] == "/metrics?a=1"
        assert not path.parent.exists()


@pytest.mark.parametrize("given", ["unix:name.sock", "unix:/folder/name", "unix://host/name.sock"])
def test_a_malformed_socket_address_is_refused_with_an_example(given):
    with pytest.raises(UserError, match=r"a.url must be .* unix:/folder/name.sock"):
        chat_endpoint(given, "a.url")


def test_a_server_gets_the_users_variables_and_its_replicas_gpus_but_nothing_of_ours(start, monkeypatch, tmp_path):
    users = {"TRITON_CACHE_DIR": "/mine", "NCCL_DEBUG": "INFO", "LOCAL_DATA": "kept", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    of_torchrun = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "a"}
    ours = {"TRITON_CACHE_DIR": "/ours", "NCCL_NVLS_ENABLE": "0", "CUDA_VISIBLE_DEVICES": "2,3,0,1", "ANY_OTHER": "1"}
    for name, value in (users | of_torchrun | {"VLLM_API_KEY": "k", "GLOO_SOCKET_IFNAME": "eth0"}).items():
        monkeypatch.setenv(name, value)
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    got = {}

    def work(*_):
        assert "PYTORCH_ALLOC_CONF" in os.environ
        os.environ.update(ours)
        with start("", "--tensor-parallel-size", "2") as url:
            got.update(get(url)["variables"])

    monkeypatch.setattr(command, "_dispatch", work)
    command.run(work, None, ())
    assert got.items() >= (users | {"CUDA_VISIBLE_DEVICES": "2,3", "GLOO_SOCKET_IFNAME": "lo"}).items()
    assert not got.keys() & {*of_torchrun, "NCCL_NVLS_ENABLE", "ANY_OTHER", "PYTORCH_ALLOC_CONF", "VLLM_API_KEY"}
    assert got["PATH"].endswith(f"{os.pathsep}{tmp_path / 'its bin'}")


def test_a_process_that_we_spawn_also_knows_which_variables_are_ours(monkeypatch):
    monkeypatch.setenv("THE_USERS", "1")
    with environment_restored(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        os.environ["OURS"] = "1"
        got = pool.submit(users_environment).result()
    assert "THE_USERS" in got and "OURS" not in got


@pytest.mark.parametrize("of_the_user", [{}, {"OMP_NUM_THREADS": "1"}])
def test_one_thread_is_passed_on_if_the_user_asked_for_it_and_not_if_torchrun_did(of_the_user):
    rank = "import json, dflash_ddp.core.process_state as it; print(json.dumps(it.users_environment()))"
    torchrun = ["sh", "-c", 'TORCHELASTIC_RUN_ID=a OMP_NUM_THREADS=1 "$@"; exit', "sh", sys.executable, "-c", rank]
    given = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | of_the_user
    got = json.loads(subprocess.check_output(torchrun, env=given))
    assert got.get("OMP_NUM_THREADS") == of_the_user.get("OMP_NUM_THREADS")


def test_a_server_whose_compiler_works_in_silence_is_not_killed_but_an_idle_one_is(start):
    compiler = "import time\nwhile time.process_time() < 1.5: pass"
    with start(f"subprocess.run([sys.executable, '-S', '-c', {compiler!r}])", patience_s=0.5) as url:
        assert get(url)["route"] == "/"
    with pytest.raises(UserError, match="silent and idle"), start("time.sleep(3600)", patience_s=0.3):
        pass


def test_a_server_that_was_given_a_key_is_refused_at_once(start):
    with pytest.raises(UserError, match="remove the key from regenerate"), start("status = 401"):
        pass


def test_the_weights_are_downloaded_with_progress_unless_vllm_is_to_make_them_up(monkeypatch, tmp_path, said):
    def download(_):
        (blobs := tmp_path / "models--someone--model/blobs").mkdir(parents=True)
        with (blobs / "shard.incomplete").open("wb") as file:
            file.truncate(30_000_000)
        until(lambda: "someone/model: 0.03 GB so far" in said.text, "a line of progress")

    monkeypatch.setattr(launcher, "weight_files", download)
    monkeypatch.setattr(launcher, "REPORT_EVERY_S", 0.01)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    launcher.fetch_weights(TargetSettings(name="someone/model"), ["--load-format", "dummy"])
    assert not list(tmp_path.iterdir())
    launcher.fetch_weights(TargetSettings(name="someone/model"), [])
    assert list(tmp_path.iterdir())
