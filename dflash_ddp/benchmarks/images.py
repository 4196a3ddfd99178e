"""The benchmarks of prompts with images: a target rank's speed, preparation, and what a drafter gains from them."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dflash_ddp.benchmarks.pictures import draw_picture, write_prompts
from dflash_ddp.benchmarks.preparation import measure_in_new_process
from dflash_ddp.benchmarks.timing import milliseconds, peak_gib, reset_peak, seconds
from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings, TargetSettings
from dflash_ddp.core.command_lines import overrides
from dflash_ddp.core.compile_cache import compiling, graphs_traced
from dflash_ddp.core.devices import compute_dtype, synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import read_json
from dflash_ddp.core.records import Row
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.conversation import GENERATED
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.features.image_prefetch import ImagePrefetch
from dflash_ddp.features.routing import MicroBatch
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.prefill import Target
from dflash_ddp.target.vision import Vision

CONVERSATIONS = 8  # in a row
LENGTH = 1536  # of each conversation, with its image
IMAGE_SIZE = (1280, 800)  # Qwen makes 1,000 tokens of this.
STREAMED_ROWS = 12
_MARKERS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")

TRAINED_PROMPTS = 6000
UNSEEN_PROMPTS = 256
_GAIN_RUN = "data.max_pixels=262144 regenerate.max_new_tokens=256 evaluate.max_new_tokens=256"


def measure_image_target(given: Settings, device: torch.device, shape: str = "27b") -> dict[str, Any]:
    """Streams rows from PNG files as a target rank does, beside transformers on pixels that are on the GPU already."""
    from transformers import AutoModelForImageTextToText

    with tempfile.TemporaryDirectory() as folder:
        config = _write_config_and_processor(folder, WORKLOADS[shape].config())
        settings = Settings(target=TargetSettings(name=folder), output_dir=folder)
        vision = Vision(settings, device)
        rows = [_row_with_images(vision, number) for number in range(STREAMED_ROWS)]
        layout = WORKLOADS[shape].fitted(given)[1].feature_layout("ce", compute_dtype(device))
        with device:
            model = AutoModelForImageTextToText.from_config(config, dtype=layout.dtype).eval().requires_grad_(False)
        del model.get_decoder().layers[layout.layers[-1] + 1 :]
        vision.wrapper = model
        reference_ms = _time_transformers(model, vision, rows[0], given.bench.repeats)
        results: dict[str, Any] = {"transformers_tokens_per_second": 1e3 * rows[0].tokens / reference_ms}

        target = Target(model, layout.layers, FastPath(rows[0].tokens, compiled=given.compile.enabled), vision)
        assert target.fast
        buffer = layout.buffer(rows[0].tokens, device)
        for precision in ("bf16", "fp8"):
            with compiling(given.compile, "target"):
                target.fast.configure(FastPath(rows[0].tokens, precision, given.compile.enabled))
                target.features(rows[0], buffer)
            results[precision] = _stream(target, vision, rows, buffer)
            results[precision]["speedup"] = reference_ms / results[precision]["row_ms"]
        return results


def _write_config_and_processor(folder: str, text_config: Any) -> Any:
    """The tower has transformers' default shape for Qwen3.5, and the processor has that family's patches."""
    import transformers
    from tokenizers import Tokenizer, models

    start, end, image, video = range(len(_MARKERS))
    config = transformers.Qwen3_5Config(
        text_config=text_config.to_dict(),
        vision_config={"out_hidden_size": text_config.hidden_size},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    config.save_pretrained(folder)
    markers = Tokenizer(models.BPE({marker: number for number, marker in enumerate(_MARKERS)}, []))
    markers.add_special_tokens(list(_MARKERS))
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 2**16, "longest_edge": 2**24}),
        transformers.PreTrainedTokenizerFast(tokenizer_object=markers),
        transformers.Qwen3VLVideoProcessor(),
    ).save_pretrained(folder)
    return config


def _row_with_images(vision: Vision, number: int) -> Row:
    """Each picture gets noise, so that it is as slow to decode as a photograph."""
    random = np.random.default_rng(number)
    store = vision.images.store
    store.folder.mkdir(parents=True, exist_ok=True)
    conversations = []
    for seed in range(number * CONVERSATIONS, (number + 1) * CONVERSATIONS):
        pixels = np.asarray(draw_picture(seed).resize(IMAGE_SIZE))
        file = store.folder / f"{seed}.png"
        Image.fromarray(pixels ^ random.integers(16, size=pixels.shape, dtype=np.uint8)).save(file, compress_level=1)
        image = [0, *vision.images.tokens_of(store.add(file.read_bytes(), file)), 1]
        text = random.integers(len(_MARKERS), 256, size=LENGTH - len(image))
        conversations.append((np.concatenate([text[:16], image, text[16:]]), np.ones(LENGTH, bool)))
    return Row.pack(conversations, CONVERSATIONS * LENGTH)


def _time_transformers(model: Any, vision: Vision, row: Row, repeats: int) -> float:
    """This is its best case: one batch of equal lengths, with no head, no later layer and no tap kept."""
    images = vision.images
    pixels = images.processor.pixels([images.picture(each.key) for each in images.placed(row.token_ids.numpy())])
    pixels["pixel_values"] = pixels["pixel_values"].to(model.dtype)
    pixels["input_ids"] = torch.tensor(images.plain(row.token_ids.numpy())).view(CONVERSATIONS, -1)
    pixels["mm_token_type_ids"] = (row.token_ids < 0).int().view(CONVERSATIONS, -1)
    inputs = {name: value.to(model.device) for name, value in pixels.items()}
    return milliseconds(partial(model.model, **inputs, use_cache=False), repeats)["median"]


def _stream(target: Target, vision: Vision, rows: list[Row], buffer: torch.Tensor) -> dict[str, float]:
    """The first row only fills the pipeline. The rows come twice, so that decoding goes on to the end."""
    batches = [MicroBatch(place, place % len(rows)) for place in range(2 * len(rows))]
    row_of = ImagePrefetch(vision, lambda batch: rows[batch.row], iter(batches))

    def read(some: list[MicroBatch]) -> None:
        for batch in some:
            target.features(row_of(batch), buffer)
            synchronize(buffer.device)

    graphs_before = graphs_traced()
    reset_peak()
    read(batches[:1])
    waited_before = vision.waited_s
    total_s = seconds(partial(read, batches[1 : 1 + len(rows)]))
    return {
        "row_ms": 1e3 * total_s / len(rows),
        "tokens_per_second": sum(row.tokens for row in rows) / total_s,
        "share_waiting_for_pixels": (vision.waited_s - waited_before) / total_s,
        "recompiles": graphs_traced() - graphs_before,
        "peak_gib": peak_gib(),
    }


def measure_image_preparation(settings: Settings, counts: tuple[int, ...] = (2000, 20_000)) -> dict[str, Any]:
    """Prepares conversations with one picture each, for a target.name that reads images."""
    runs = []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            path = write_prompts(Path(folder, "chats.jsonl"), range(count), answer="It is a made-up picture.")
            data = DataSettings(path=str(path), cache_dir=f"{folder}/corpus", workers=settings.data.workers)
            runs.append({"images": count} | measure_in_new_process(Settings(target=settings.target, data=data)))
    return {"runs": runs, "time_ratio": runs[-1]["seconds"] / runs[0]["seconds"]}


def measure_image_gain(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Trains one drafter on made-up pictures, and one on as many answer tokens for the text prompts in data.path.

    target.name must read images. Both drafters meet the same unseen pictures. The runs stay in output_dir.
    """
    folder = settings.run_dir.path
    trained = write_prompts(folder / "data/trained.jsonl", range(TRAINED_PROMPTS))
    unseen = write_prompts(folder / "data/unseen.jsonl", range(TRAINED_PROMPTS, TRAINED_PROMPTS + UNSEEN_PROMPTS))
    common: dict[str, Any] = {"target.name": settings.target.name, "compile.cache_dir": settings.compile.cache_dir}
    common |= {"device": device.type, "evaluate.path": str(unseen), "evaluate.prompts": UNSEEN_PROMPTS}

    def run(command: str, name: str, values: dict[str, Any]) -> RunDir:
        keys = overrides(common | values | {"output_dir": str(folder / name)})
        subprocess.run([sys.executable, "-m", f"dflash_ddp.{command}", *_GAIN_RUN.split(), *keys], check=True)
        return RunDir(folder / name)

    with_images = run("train", "images", {"data.path": str(trained)})
    answers = folder / "data/text_answers.jsonl"
    run("regenerate", "text", {"data.path": data_path(settings), "regenerate.out": str(answers)})
    as_many = folder / "data/as_many.jsonl"
    _copy_answer_tokens(answers, as_many, sum(map(_answer_tokens, with_images.answers.read_text().splitlines())))
    text_alone = run("train", "text", {"data.path": str(as_many)})

    results: dict[str, Any] = {}
    for name, each in (("images", with_images), ("text", text_alone)):
        summary = read_json(each.summary)
        evaluation = read_json(each.evaluation)
        results[name] = {"answer_tokens": summary["data"]["trained"], "steps": summary["steps"]}
        results[name] |= {field: evaluation[field] for field in ("acceptance_length", "interval", "prompts")}
    accepted = {name: each["acceptance_length"] - 1 for name, each in results.items()}
    return results | {"text_share_of_accepted_drafts": accepted["text"] / accepted["images"]}


def _answer_tokens(line: str) -> int:
    return sum(len(answer["token_ids"]) for answer in json.loads(line).get(GENERATED, []))


def _copy_answer_tokens(answers: Path, out: Path, wanted: int) -> None:
    lines = answers.read_text().splitlines(keepends=True)
    totals = np.cumsum(list(map(_answer_tokens, lines)))
    if totals[-1] < wanted:
        raise UserError(f"The prompts in data.path got {totals[-1]:,} answer tokens, but {wanted:,} are needed.")
    out.write_text("".join(lines[: 1 + int(np.searchsorted(totals, wanted))]))
