"""Tiny random targets that read images, with real processors and templates, and transformers as their oracle."""

import base64
import functools
import io
import json
import string
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from families import LINEAR, SIZES, WINDOWED
from PIL import Image
from real_templates import ALL_TEMPLATES, TEMPLATES
from real_vllm import SHAPES
from tiny import make_tokenizer, write_jsonl

from dflash_ddp import api
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.preparation import prepare_corpus

SEEING = ("qwen3_5", "qwen3_vl", "gemma4", "idefics3")
_SCRATCH = tempfile.TemporaryDirectory()
_QWEN_TOKENS = ["<|im_start|>", "<|endoftext|>", "<|im_end|>", "<|reserved|>", "<|vision_start|>", "<|vision_end|>"]
_QWEN_TOKENS += ["<|image_pad|>", "<|video_pad|>"]
_GEMMA_TOKENS = ["<pad>", "<bos>", "<turn|>", "<|reserved|>", "<|image>", "<image|>", "<|image|>", "<|video|>"]
_GEMMA_TOKENS += ["<|audio|>", "<|audio>", "<audio|>", "<|turn>", "<|channel>", "<channel|>", "<|think|>"]
_IDEFICS_TOKENS = ["<|im_start|>", "<|endoftext|>", "<end_of_utterance>", "<|reserved|>", "<fake_token_around_image>"]
_IDEFICS_TOKENS += ["<global-img>", "<image>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))]


def _qwen(family, text, vision):
    from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    template = TEMPLATES["qwen3_5_nothink" if family.startswith("qwen3_5") else "qwen3_vl"]
    tokenizer = make_tokenizer(template, _QWEN_TOKENS)
    tokenizer.add_tokens(["<think>", "</think>"])
    scaling = dict(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    size = {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}
    images = Qwen2VLImageProcessor(size=size, **scaling)
    processor = Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), template)
    rope = dict(rope_type="default", rope_theta=100.0, mrope_section=[4, 2, 2], mrope_interleaved=True)
    if family.startswith("qwen3_5"):
        text = LINEAR | {"rope_parameters": rope | {"partial_rotary_factor": 1.0}} | text
    else:
        text = {"rope_parameters": rope} | text
    sizes = dict(depth=3, hidden_size=32, intermediate_size=32, num_heads=2, num_position_embeddings=64)
    sizes |= {"deepstack_visual_indexes": [0, 1, 2] if family.startswith("qwen3_vl") else [], "initializer_range": 0.2}
    sizes["out_hidden_size"] = (SIZES | text)["hidden_size"]
    ids = dict(vision_start_token_id=4, vision_end_token_id=5, image_token_id=6, video_token_id=7)
    return processor, dict(text_config=SIZES | text, vision_config=sizes | vision, **ids)


def _gemma(_family, text, vision):
    from transformers import Gemma4AudioFeatureExtractor, Gemma4ImageProcessor, Gemma4Processor, Gemma4VideoProcessor
    from transformers import PreTrainedTokenizerFast as Tokenizer

    named = dict(boi_token=4, eoi_token=5, image_token=6, audio_token=8, boa_token=9, eoa_token=10)
    tokenizer = Tokenizer(
        tokenizer_object=make_tokenizer(special=_GEMMA_TOKENS).backend_tokenizer,
        chat_template=TEMPLATES["gemma4"],
        extra_special_tokens={name: _GEMMA_TOKENS[number] for name, number in named.items()},
        **dict(pad_token="<pad>", bos_token="<bos>", eos_token="<turn|>"),
    )
    images = Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    processor = Gemma4Processor(
        Gemma4AudioFeatureExtractor(), images, tokenizer, Gemma4VideoProcessor(), TEMPLATES["gemma4"]
    )
    own = dict(global_head_dim=32, hidden_size_per_layer_input=8, vocab_size_per_layer_input=288, pad_token_id=0)
    own |= dict(use_bidirectional_attention="vision", sliding_window=40)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2, head_dim=16)
    sizes |= dict(num_key_value_heads=2, patch_size=4, position_embedding_size=256, initializer_range=0.2)
    ids = {f"{name}_id": named[name] for name in ("boi_token", "eoi_token", "image_token", "audio_token")}
    return processor, dict(
        text_config=SIZES | WINDOWED | own | text, vision_config=sizes | vision, video_token_id=7, **ids
    )


def _idefics(_family, text, vision):
    from transformers import Idefics3ImageProcessor, Idefics3Processor

    tokenizer = make_tokenizer(ALL_TEMPLATES["smolvlm"], _IDEFICS_TOKENS)
    tokenizer.eos_token = tokenizer.pad_token = "<end_of_utterance>"
    images = Idefics3ImageProcessor(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=tokenizer.chat_template)
    sizes = dict(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2)
    sizes |= dict(image_size=32, patch_size=8, initializer_range=0.2)
    return processor, dict(
        text_config=SIZES | {"model_type": "llama"} | text,
        vision_config=sizes | vision,
        **dict(image_token_id=6, scale_factor=2, pad_token_id=2),
    )


def make_seeing(folder, family, vision=None, **text):
    """Save a target with its processor. It writes only letters."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    make = {"gemma4": _gemma, "idefics3": _idefics}.get(family, _qwen)
    processor, sizes = make(family, {"vocab_size": 288, "tie_word_embeddings": False} | text, vision or {})
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, tie_word_embeddings=False, **json.loads(json.dumps(sizes)))
    model = AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-3)
    tokenizer = processor.tokenizer
    said = tokenizer.encode(string.ascii_letters, add_special_tokens=False)
    model.lm_head.weight[[token for token in range(288) if token not in said]] = 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def make_shaped(folder, family):
    """Save a Qwen whose heads have sizes for which there are GPU kernels."""
    sizes = {name: value for name, value in SHAPES["hybrid"].items() if name != "model_type"}
    rope = dict(rope_type="default", rope_theta=1e4, mrope_interleaved=True)
    if family == "qwen3_5":
        rope |= dict(mrope_section=[11, 11, 10], partial_rotary_factor=0.25)
    else:
        sizes = {name: value for name, value in sizes.items() if "linear" not in name and name != "layer_types"}
        sizes["head_dim"], rope["mrope_section"] = 128, [24, 20, 20]
    vision = dict(hidden_size=128, intermediate_size=128, initializer_range=0.05)
    return make_seeing(folder, family, vision, rope_parameters=rope, **sizes)


@functools.cache
def seeing(family):
    return make_seeing(Path(_SCRATCH.name) / family, family)


def picture(seed, size=(96, 64), kind="PNG"):
    """Return the bytes of a picture of random blocks."""
    blocks = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).save(encoded, kind)
    return encoded.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def turn(role, *pieces):
    """Return a message in OpenAI's form, of texts and of pictures' bytes."""
    if all(isinstance(piece, str) for piece in pieces):
        return {"role": role, "content": "".join(pieces)}
    parts = [
        {"type": "text", "text": piece}
        if isinstance(piece, str)
        else {"type": "image_url", "image_url": {"url": data_url(piece)}}
        for piece in pieces
    ]
    return {"role": role, "content": parts}


def asking(*pieces, answer=None):
    return {"messages": [turn("user", *pieces), *([turn("assistant", answer)] if answer else [])]}


def settings_for(target, folder, *keys, path="data.jsonl"):
    given = f"target.name={target}", f"data.path={folder / path}", f"output_dir={folder / 'run'}", "device=cpu"
    return api.load_settings("recipe=smollm2", *given, "data.holdout=0", "data.max_length=1024", *keys)


def corpus_of(settings):
    return prepare_corpus(settings, load_tokenizer(settings.target))


class Oracle:
    """transformers' own processor and model, which read one conversation at a time."""

    def __init__(self, target, device="cpu", **options):
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.processor = AutoProcessor.from_pretrained(target)
        self.model = AutoModelForImageTextToText.from_pretrained(target, dtype=torch.float32).to(device)
        self.options = options

    def inputs(self, messages, prompt=False):
        urls = [
            part["image_url"]["url"]
            for each in messages
            if isinstance(each["content"], list)
            for part in each["content"]
            if "image_url" in part
        ]
        images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        bare = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
        for each in bare:
            if isinstance(each["content"], str) and self.model.config.model_type == "idefics3":
                each["content"] = [{"type": "text", "text": each["content"]}]
        text = self.processor.tokenizer.apply_chat_template(bare, tokenize=False, add_generation_prompt=prompt)
        options = dict(add_special_tokens=False, return_tensors="pt") | self.options
        return self.processor(text=[text], images=[images] if images else None, **options).to(self.model.device)

    @torch.no_grad()
    def features(self, messages, taps):
        """An engine's tap i is the input of layer i + 1."""
        found = {}
        layers = self.model.get_decoder().layers
        hooks = [
            layers[tap + 1].register_forward_pre_hook(
                lambda _, given, tap=tap: found.update({tap: given[0][0].clone()})
            )
            for tap in taps
        ]
        self.model(**self.inputs(messages), use_cache=False)
        for hook in hooks:
            hook.remove()
        return torch.cat([found[tap] for tap in taps], 1)

    def greedy(self, messages, most):
        inputs = self.inputs(messages, prompt=True)
        stop = self.processor.tokenizer.eos_token_id
        tokens = self.model.generate(**inputs, do_sample=False, max_new_tokens=most, eos_token_id=stop)
        return tokens[0, inputs["input_ids"].shape[1] :].tolist()


def prepared(target, folder, records, *keys):
    write_jsonl(folder / "data.jsonl", records)
    return corpus_of(settings_for(target, folder, *keys))


def bomb(side):
    """Return a whole PNG of one bit a pixel, which is small although it decodes to three bytes a pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    pixels = zlib.compress(bytes(side * (1 + side // 8)))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
