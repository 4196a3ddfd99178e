"""evaluate.url, against stand-ins for both engines on loopback."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from harness import settings_from

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import read_json, write_json
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.evaluation import acceptance as evaluation
from dflash_ddp.evaluation.results import add_served

PAGE = """# HELP vllm:spec_decode_num_drafts_total Number of spec decoding drafts.
vllm:spec_decode_num_drafts_total{{engine="0",model_name="a b"}} {0}.0
vllm:spec_decode_num_drafts_total{{engine="1",model_name="a b"}} 1e+03
vllm:spec_decode_num_drafts_created{{engine="0",model_name="a b"}} {1}7.0
vllm:spec_decode_num_accepted_tokens_total{{engine="0",model_name="a b"}} {1}.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{{engine="0",model_name="a b",position="0"}} {1}.0
"""


@contextmanager
def engine(name, speculating=True, status=200):
    """Each request takes 4 rounds, and 6 drafts are accepted."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = PAGE.format(50 + 4 * len(asked), 70 + 6 * len(asked)) * speculating
            self.answer(page if self.path == "/metrics" else json.dumps({"data": [{"id": "it", "owned_by": name}]}))

        def do_POST(self):
            asked.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            counts = {"spec_verify_ct": 4, "spec_num_correct_drafts": 6} if speculating else {}
            self.answer(json.dumps({"meta_info": {"completion_tokens": 11} | counts}))

        def answer(self, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@pytest.fixture
def folder(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def evaluate(folder, *overrides):
    keys = "evaluate.prompts=2", "evaluate.max_new_tokens=5", f"output_dir={folder}"
    evaluation.evaluate(settings_from(*keys, *overrides))
    return read_json(folder / "evaluation.json")


@pytest.mark.parametrize(
    ("name", "path", "ids"), [("vllm", "/v1/completions", "prompt"), ("sglang", "/generate", "input_ids")]
)
def test_the_servers_own_counters_stand_beside_ours(name, path, ids, folder, monkeypatch):
    with engine(name) as (url, asked):
        first = evaluate(folder, f"evaluate.url={url}/v1")
        monkeypatch.setattr(evaluation, "load_model", None)  # The second time, the server may hold the GPU.
        assert evaluate(folder, f"evaluate.url={url}") == first
    assert first["served"] == {"engine": name, "acceptance_length": 2.5, "rounds": 8} and first["rounds"] > 0
    assert {each for each, _ in asked} == {path} and isinstance(asked[0][1][ids][0], int)
    assert asked[0][1].get("sampling_params", asked[0][1])["temperature"] == 0
    assert f"Served by {name}: 2.50" in (folder / "drafter/README.md").read_text()


@pytest.mark.parametrize(
    ("server", "said"),
    [
        (("vllm", False), "not speculating"),
        (("sglang", False), "not speculating"),
        (("other",), "neither vLLM nor SGLang"),
        (("vllm", True, 401), "OPENAI_API_KEY"),
    ],
)
def test_a_server_that_cannot_count_says_why(server, said, folder):
    with engine(*server) as (url, _), pytest.raises(UserError, match=said):
        evaluate(folder, f"evaluate.url={url}")


@pytest.mark.parametrize(("served", "warned"), [(3.9, False), (1.4, True)])
def test_a_server_that_accepts_far_less_gets_a_warning(served, warned, folder, monkeypatch):
    warnings = []
    monkeypatch.setattr("dflash_ddp.core.console.log.warning", warnings.append)
    write_json(folder / "evaluation.json", {"acceptance_length": 4.0})
    add_served(RunDir(folder), {"engine": "vllm", "acceptance_length": served})
    assert bool(warnings) == warned
