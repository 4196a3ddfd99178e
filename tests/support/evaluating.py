"""Evaluations of the tiny run, and model-written stand-ins for the standard benchmarks, with their columns."""

import json

from tiny import make_tokenizer, write_jsonl

from dflash_ddp import api

STAND_INS = {
    "gsm8k": [{"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"} for n in range(5)],
    "math500": [{"problem": f"Halve {2 * n}.", "subject": ("Algebra", "Geometry")[n % 2]} for n in range(6)],
    "humaneval": [{"task_id": n, "prompt": f"def plus_{n}(x):\n    return {{x}}"} for n in range(5)],
    "mbpp": [{"prompt": f"Write a function that adds {n}.", "code": "pass"} for n in range(5)],
    "mt_bench": [{"prompt": [f"Name sea {n}.", "And another?"], "category": f"topic {n // 10}"} for n in range(80)],
}


def write_stand_ins(folder):
    folder.mkdir(exist_ok=True)
    for name, rows in STAND_INS.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    return folder


def evaluate(run, *keys):
    usual = f"output_dir={run}", "evaluate.prompts=2", "evaluate.max_new_tokens=6", "evaluate.decoded=1"
    return api.evaluate(api.load_settings(*usual, *map(str, keys)))


def score(run, *keys):
    """Evaluate more quickly, with the whole block alone and no real decoding."""
    return evaluate(run, "evaluate.decoded=0", "evaluate.drafts=[]", *keys)


def edit_results(run, **values):
    """Give every result of the folder these values."""
    for path in [run / "evaluation.json", *run.glob("evaluations/*.json")]:
        path.write_text(json.dumps(json.loads(path.read_text()) | values))


def kept_ids(run):
    """Return the prompt and the answer of each turn of each conversation that the folder keeps."""
    files = sorted((run / "evaluations/answers").glob("*.json"))
    conversations = [each for file in files for each in json.loads(file.read_text())["conversations"]]
    return [[(turn["prompt"], turn["answer"]) for turn in turns] for turns in conversations]


def kept_turns(run):
    """Return the same as `kept_ids`, but as text."""
    decode = make_tokenizer().decode
    return [[tuple(map(decode, turn)) for turn in turns] for turns in kept_ids(run)]
