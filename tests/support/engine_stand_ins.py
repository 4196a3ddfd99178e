"""Stand-ins for vLLM, SGLang and llama.cpp on loopback, which answer and count as those do."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evaluating import kept_ids


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # With the usual five, some of many clients that connect at once are reset.


def page(name, rounds, kept, verified):
    """vLLM's has a line for each of its replicas, and counts that were there before."""
    if name == "llamacpp":
        lines = [
            f'llamacpp:spec_decode_num_accepted_tokens_per_pos_total{{position="{at}"}} {n}'
            for at, n in enumerate(kept)
        ]
        return "\n".join([f"llamacpp:spec_decode_num_drafts_total {rounds}", *(lines if rounds else [])])
    lines = ["# HELP vllm:spec_decode_num_drafts_total Number of spec decoding drafts."]
    for replica, (count, each) in enumerate([(f"{rounds + 50}.0", kept), ("1e+03", [70] * len(kept))] * bool(kept)):
        labels = f'engine="{replica}",model_name="a b"'
        lines += [f"vllm:spec_decode_num_drafts_{kind}{{{labels}}} {count}" for kind in ("total", "created")]
        lines += [
            f'vllm:spec_decode_num_accepted_tokens_per_pos_total{{{labels},position="{at}"}} {n}.0'
            for at, n in enumerate(each)
        ]
    lines += [
        f'vllm:spec_decode_num_verified_tokens_per_pos_total{{engine="0",position="{at}"}} {n}.0'
        for at, n in enumerate(verified)
    ]
    return "\n".join(lines)


@contextmanager
def engine(name, run, drafts=3, accepts=0, status=200, tick=lambda: None, verifies=None, shares=None):
    """It gives the target's answers, and keeps `accepts` drafts in each round: a number, or one for each prompt.

    With `verifies` it checks only so many drafts of a round, and counts those as vLLM 0.36 does. With `shares`,
    its metrics say that these shares of its rounds kept each draft.
    """
    answers = {tuple(prompt): answer for turns in kept_ids(run) for prompt, answer in turns}
    asked, histogram, counting = [], [0] * (drafts + 1), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            verified = [] if verifies is None else [sum(histogram) * (at < verifies) for at in range(drafts)]
            kept = [sum(histogram[at + 1 :]) for at in range(drafts)]
            if shares:
                kept = [round(share * sum(histogram)) for share in shares]
            counts = page(name, sum(histogram), kept, verified)
            self.answer(counts if self.path == "/metrics" else json.dumps({"data": [{"id": "it", "owned_by": name}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert self.headers["Connection"] == "close"  # Under load, threads would race for one that is left open.
            asked.append((self.path, body))
            prompt = tuple(body.get("prompt") or body["input_ids"])
            said, kept = answers[prompt], accepts if isinstance(accepts, int) else accepts[prompt]
            rounds = -(-(len(said) - 1) // (kept + 1)) * bool(drafts)
            with counting:
                histogram[kept] += rounds
            counts = {"spec_verify_ct": rounds, "spec_num_proposed_drafts": rounds * drafts}
            counts |= {"spec_correct_drafts_histogram": [0] * kept + [rounds]}
            replies = {"/v1/completions": {"choices": [{"token_ids": said}]}, "/completion": {"tokens": said}}
            replies["/generate"] = {"output_ids": said, "meta_info": counts if drafts else {}}
            tick()
            self.answer(json.dumps(replies[self.path]))

        def answer(self, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
