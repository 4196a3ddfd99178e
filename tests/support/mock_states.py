"""A stand-in for a vLLM server that hands out hidden states. They are transformers' own.

Run as a script, it is the `vllm` command, and writes what it was started with to a file in MOCK_FOLDER.
"""

import fcntl
import json
import os
import socket
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


class StatesServer(ThreadingHTTPServer):
    """`fault` is given a request's body, and may name what goes wrong with it."""

    request_queue_size = 128

    def __init__(self, target, ids, folder, port=0, record=True, fault=lambda _: None, uds=None):
        self.address_family = socket.AF_UNIX if uds else socket.AF_INET
        super().__init__(str(uds) if uds else ("127.0.0.1", port), Handler)
        self.name, self.ids, self.folder, self.fault = str(target), ids, Path(folder), fault
        self.model, self.turn = (
            AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32, attn_implementation="eager"),
            threading.Lock(),
        )
        self.url = f"unix:{uds}" if uds else f"http://127.0.0.1:{self.server_port}"
        self.asked, self.released = [], threading.Event()
        self.folder.mkdir(exist_ok=True)
        if record:
            (self.folder / "layers.json").write_text(json.dumps({"layer_ids": ids}))

    def server_bind(self):
        if self.address_family == socket.AF_UNIX:
            self.socket.bind(self.server_address)
        else:
            super().server_bind()

    @property
    def files(self):
        return sorted(path.name for path in self.folder.glob("cmpl-*"))

    @torch.no_grad()
    def complete(self, body):
        prompt, before_norm = torch.tensor([body["prompt"]]), []
        decoder = self.model.get_decoder()
        norm = decoder.embedding_norm if self.model.config.model_type == "lfm2" else decoder.norm
        with self.turn, norm.register_forward_pre_hook(lambda _, x: before_norm.append(x[0])):
            output = self.model(prompt, output_hidden_states=True)
            states = [*output.hidden_states[:-1], before_norm[0]]
            choice = {"token_ids": self.greedy(body) if body.get("return_token_ids") else None}
        top = output.logits[0, -1].log_softmax(0).topk(body.get("logprobs", 1))
        names = [f"token_id:{each}" for each in top.indices.tolist()]
        choice["logprobs"] = {"top_logprobs": [dict(zip(names, top.values.tolist(), strict=True))]}
        return choice, {"hidden_states": torch.stack([states[each][0] for each in self.ids], 1), "token_ids": prompt[0]}

    def greedy(self, body):
        prompt = torch.tensor([body["prompt"]])
        return self.model.generate(prompt, max_new_tokens=body["max_tokens"], do_sample=False)[
            0, prompt.shape[1] :
        ].tolist()

    def stop(self):
        self.released.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.asked.append(body)
        if (fault := server.fault(body)) == "dead":
            return
        if isinstance(fault, int):
            return self.reply(fault, {"error": f"not with {self.headers['Authorization']}"})
        if fault == "slow":
            server.released.wait()
        choice, tensors = server.complete(body)
        if fault == "short":
            tensors["hidden_states"] = tensors["hidden_states"][1:]
        if fault == "other tokens":
            tensors["token_ids"] = tensors["token_ids"] + 1
        if fault in ("nan", "-inf"):
            tensors["hidden_states"][-1, 0, 3] = float(fault)
        path = server.folder / f"cmpl-{body['request_id']}-0-{uuid.uuid4().hex[:8]}.safetensors"
        with open(f"{path}.lock", "w") as lock:  # As vLLM may, it replies before it writes.
            fcntl.flock(lock, fcntl.LOCK_EX)
            named = {"hidden_states_path": str(fault if isinstance(fault, Path) else path)}
            self.reply(
                200, {"model": server.name, "choices": [choice], "kv_transfer_params": fault != "plain" and named}
            )
            if fault == "locked":
                server.released.wait()
            if fault != "missing":
                save_file(tensors, path)
            if fault == "cut":
                os.truncate(path, path.stat().st_size - 8)

    def reply(self, status, value):
        text = json.dumps(value).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", len(text))
            self.end_headers()
            self.wfile.write(text)

    def log_message(self, *_):
        pass


@contextmanager
def states_server(*arguments, **options):
    server = StatesServer(*arguments, **options)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.stop()


if __name__ == "__main__":
    given = dict(zip(sys.argv, sys.argv[1:], strict=False))
    ids = json.loads(given["--speculative-config"])["draft_model_config"]["hf_config"]
    folder = json.loads(given["--kv-transfer-config"])["kv_connector_extra_config"]["shared_storage_path"]
    Path(os.environ["MOCK_FOLDER"], f"{os.getpid()}.json").write_text(json.dumps([folder, sys.argv[1:]]))
    ids = ids["eagle_aux_hidden_state_layer_ids"]
    StatesServer(given["serve"], ids, folder, record=False, uds=given["--uds"]).serve_forever()
