"""An answer that a source repeats is trained on once. A log holds each again with every later request."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dflash_ddp.data.index import Index, owners


def without_repeats(index: Index, folder: Path) -> Index:
    """Repeated answers lose their loss, and a sequence with none left is taken out of the files."""
    repeated = _repeated(index)
    if not repeated.any():
        return index
    sequence_of, answers = index.sequence_of, index.answers[repeated]
    sequences, conversations = index.sequences.copy(), index.conversations.copy()
    np.subtract.at(sequences["trained"], sequence_of[repeated], answers["stop"] - answers["start"])
    sequences["answers"] = np.bincount(sequence_of[~repeated], minlength=len(sequences))
    stays = sequences["answers"] > 0
    unmasked = stays[sequence_of[repeated]]
    with (folder / "loss_mask.bin").open("r+b") as mask:
        for first, answer in zip(index.starts[sequence_of[repeated][unmasked]], answers[unmasked], strict=True):
            mask.seek(first + answer["start"])
            mask.write(bytes(int(answer["stop"] - answer["start"])))
    for name, width in (("token_ids.bin", 4), ("loss_mask.bin", 1)):
        _close_gaps(folder / name, index.starts * width, stays)
    conversations["sequences"] = np.bincount(index.conversation_of[stays], minlength=len(conversations))
    kept = conversations["sequences"] > 0
    return replace(
        index,
        conversations=conversations[kept],
        sequences=sequences[stays],
        answers=index.answers[~repeated],
        questions=index.questions[kept[owners(conversations["questions"])]],
        source=index.source[kept],
    )


def _repeated(index: Index) -> np.ndarray:
    """Of equal answers one stays: uncut if possible, and in the longest sequence, which then stands for its stages."""
    answers, sequence_of = index.answers, index.sequence_of
    said = answers["said"] + index.source[index.conversation_of[sequence_of]].astype(np.uint64)
    thought, has_messages = answers["thought"], answers["said"] != 0
    # What a client sends back as history, without the reasoning that the answer was written with.
    stripped = (thought == 0) & ~answers["last"] & np.isin(said, said[thought != 0])
    merit = [-index.sequences["length"][sequence_of], answers["start"] - answers["stop"], stripped]
    order = np.lexsort([*merit, thought, said])
    again = (said[order[1:]] == said[order[:-1]]) & (thought[order[1:]] == thought[order[:-1]])
    stripped[order[1:][again]] = True
    return stripped & has_messages


def _close_gaps(path: Path, starts: np.ndarray, stays: np.ndarray) -> None:
    """Move the sequences that stay to the front of the file."""
    with path.open("rb") as source, path.open("r+b") as file:
        for number in np.flatnonzero(stays):
            source.seek(starts[number])
            file.write(source.read(starts[number + 1] - starts[number]))
        file.truncate()
