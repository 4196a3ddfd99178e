"""Tiny targets that can write prompts, and whose answers a drafter learns in seconds."""

import random
import string

import torch
from harness import SMALL
from tiny import make_target, make_tokenizer, write_jsonl
from transformers import AutoModelForCausalLM

LETTERS = string.ascii_letters
LOWER, UPPER = LETTERS[:26], LETTERS[26:]  # two kinds of traffic
KEYS = (
    *SMALL,
    "regenerate.max_new_tokens=24",
    "regenerate.batch_size=32",
    "evaluate.max_new_tokens=24",
    "data.holdout=16",
    "train.steps=100",
    "train.lr=1e-2",
    "train.anchors_per_row=64",
    "train.rows_per_step=1",
)
UNNAMED = (*KEYS, "recipe=auto", "train.initialization=random")  # The other recipes name a target.


def make_talker(folder, seed=0, stop_logit=6.5):
    """Greedily, each letter is followed by the next of a shuffled alphabet of its own case. Sampled, by any letter.

    An answer starts with "a", unless its prompt comes from `questions`.
    """
    make_target(folder, "llama", num_hidden_layers=4, hidden_size=128, tie_word_embeddings=False)
    model, tokenizer, draw = AutoModelForCausalLM.from_pretrained(folder), make_tokenizer(), random.Random(seed)
    ids = dict(zip(LETTERS, tokenizer(LETTERS, add_special_tokens=False).input_ids, strict=True))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "o_proj" in name or "down_proj" in name:
                weight.mul_(0.003)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, 0] = 0
        embedding.copy_(torch.nn.functional.normalize(embedding))
        embedding[:, 0] = 1  # Every state has this channel, which gives the head a bias.
        model.model.norm.weight.fill_(1 / 8)
        head.zero_()
        head[:, 0] = -10
        head[tokenizer.eos_token_id, 0] = stop_logit
        for alphabet in (LOWER, UPPER):
            order = draw.sample(alphabet, len(alphabet))
            for letter, following in zip(order, order[1:] + order[:1], strict=True):
                head[ids[following]] = 2 * embedding[ids[letter]]
                head[ids[following], 0] = 6
        newline = tokenizer("\n", add_special_tokens=False).input_ids[0]
        head[ids[LETTERS[0]], 1:] += 2 * embedding[newline, 1:]
    model.save_pretrained(folder)
    return folder


def questions(numbers, letters=LOWER):
    """Prompts that are already rendered, and end in the letter from which the target's answer goes on."""
    chat = "<|im_start|>user\nQuestion {}?<|im_end|>\n<|im_start|>assistant\n{}"
    return [{"prompt": chat.format(number, random.Random(number).choice(letters))} for number in numbers]


def write_questions(path, numbers, letters=LOWER):
    return write_jsonl(path, questions(numbers, letters))
