"""Made-up prompts with images for the benchmarks: scenes of shapes, bar charts, receipts and dialog boxes."""

import json
import random
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIDE = 512
_COLOURS = ("red", "green", "blue", "orange", "purple", "black", "gray", "brown", "pink", "gold")
_PAPERS = ("white", "ivory", "lightblue", "lightgray", "beige")
_GOODS = ("Apples", "Bread", "Coffee", "Milk", "Paper", "Rice", "Soap", "Tea", "Eggs", "Lamps", "Chairs", "Books")
_ACTIONS = ("Save", "Delete", "Open", "Share", "Print", "Upload", "Rename", "Export")
_THINGS = ("file", "folder", "photo", "message", "account", "report", "playlist", "contact")
_QUESTIONS = (
    "Describe this image in detail.",
    "What does this image show? Answer in a few sentences.",
    "Explain what you see to somebody who cannot see it.",
    "Write a long description of this picture.",
    "Summarize the information in this image.",
    "List everything that appears in this image, and say where it is.",
)


def draw_picture(seed: int) -> Image.Image:
    draw = random.Random(seed)
    picture = Image.new("RGB", (SIDE, SIDE), draw.choice(_PAPERS))
    kinds: list[Callable[[ImageDraw.ImageDraw, random.Random], None]] = [_shapes, _chart, _receipt, _dialog]
    draw.choice(kinds)(ImageDraw.Draw(picture), draw)
    return picture


def write_prompts(path: Path, seeds: Iterable[int], answer: str | None = None) -> Path:
    """Writes a record for each seed, with its picture in a file beside `path`."""
    (path.parent / "pictures").mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for seed in seeds:
            image = f"pictures/{seed}.png"
            draw_picture(seed).save(path.parent / image, compress_level=1)
            record = {"question": _QUESTIONS[seed % len(_QUESTIONS)], "image": image, "answer": answer}
            print(json.dumps(record), file=file)
    return path


def _write(pen: ImageDraw.ImageDraw, x: float, y: float, text: str, size: int = 24, colour: str = "black") -> None:
    pen.text((x, y), text, colour, ImageFont.load_default(size))


def _shapes(pen: ImageDraw.ImageDraw, draw: random.Random) -> None:
    for _ in range(draw.randint(1, 5)):
        circle = (draw.randint(80, SIDE - 80), draw.randint(80, SIDE - 80), draw.randint(30, 80))
        pen.regular_polygon(circle, draw.choice([3, 4, 6, 64]), fill=draw.choice(_COLOURS))


def _chart(pen: ImageDraw.ImageDraw, draw: random.Random) -> None:
    goods = draw.sample(_GOODS, draw.randint(3, 5))
    width = (SIDE - 60) / len(goods)
    _write(pen, 100, 15, f"{draw.choice(['Sales', 'Orders', 'Returns'])} in {draw.randint(1990, 2025)}", 34)
    for place, name in enumerate(goods):
        value = draw.randint(5, 99)
        left = 40 + place * width
        top = 450 - 3.5 * value
        pen.rectangle((left, top, left + 0.7 * width, 450), draw.choice(_COLOURS))
        _write(pen, left, top - 30, str(value))
        _write(pen, left, 460, name)


def _receipt(pen: ImageDraw.ImageDraw, draw: random.Random) -> None:
    cents = {name: draw.randint(50, 2000) for name in draw.sample(_GOODS, draw.randint(2, 7))}
    _write(pen, 60, 20, f"Receipt {draw.randint(100, 9999)}", 40)
    for line, (name, price) in enumerate([*cents.items(), ("Total", sum(cents.values()))]):
        _write(pen, 60, 100 + 46 * line, name, 30)
        _write(pen, 330, 100 + 46 * line, f"${price / 100:.2f}", 30)


def _dialog(pen: ImageDraw.ImageDraw, draw: random.Random) -> None:
    action = draw.choice(_ACTIONS)
    thing = draw.choice(_THINGS)
    colour = draw.choice(_COLOURS)
    top = draw.randint(40, 200)
    pen.rectangle((20, top, 492, top + 260), "white", "black")
    pen.rectangle((20, top, 492, top + 50), colour)
    _write(pen, 35, top + 8, f"{action} {thing}", 30, "white")
    _write(pen, 35, top + 90, f"Do you want to {action.lower()} {draw.randint(2, 99)} {thing}s?")
    for left, label in ((90, "Cancel"), (290, action)):
        pen.rounded_rectangle((left, top + 180, left + 140, top + 230), 10, colour)
        _write(pen, left + 25, top + 190, label, colour="white")
