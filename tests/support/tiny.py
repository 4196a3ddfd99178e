"""A tiny target, tiny chat data, and the real commands run on them."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from preloaded import PreloadedJob, can_preload

ROOT = Path(__file__).parents[2]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|reserved|>"]


def make_tokenizer(template=TEMPLATE, special=SPECIAL):
    """One token for each byte, after the special ones. Pad equals EOS, and there is no mask token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def make_target(folder, model_type="qwen3", **changes):
    """Save a random six-layer model and its tokenizer. Its vocabulary has 12 spare rows."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = dict(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=6,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        vocab_size=272,
        max_position_embeddings=2048,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=2,
        pad_token_id=None,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def make_chats(path, count=40):
    """Counting exercises with answers of very unequal lengths."""
    draw = random.Random(0)
    spans = [(start, draw.randint(1, 16)) for start in range(count)]
    rows = [chat(f"Count {n} from {a}.", " ".join(str(a + i) for i in range(n))) for a, n in spans]
    return write_jsonl(path, rows)


def command_line(name, *overrides, ranks=1, torchrun=()):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}", *torchrun]
    return [sys.executable, *(launcher if ranks > 1 else []), "-m", f"dflash_ddp.{name}", *map(str, overrides)]


def environment(**changes):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | changes


def run(name, *overrides, ranks=1, fails=False, env=None):
    """Run a command and return all that it printed. Several ranks are forked from a preloaded process."""
    env = environment(**env or {})
    with tempfile.NamedTemporaryFile() as log:
        if ranks > 1 and can_preload():
            process = PreloadedJob(f"dflash_ddp.{name}", list(map(str, overrides)), ranks, env, Path(log.name))
        else:
            line = command_line(name, *overrides, ranks=ranks)
            process = subprocess.Popen(line, env=env, stdout=log, stderr=subprocess.STDOUT)
        try:
            process.wait(500)
        finally:
            process.kill()
        output = Path(log.name).read_text()
    assert (process.returncode != 0) == fails, output
    return output
