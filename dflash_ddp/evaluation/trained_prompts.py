"""The prompts that a drafter was trained on, which no evaluation may use, and a run's record of them.

A prompt is known by a hash of what the user has said in it, so it stays the same under another system prompt or
thinking mode. If training asked those words in many contexts, as with "Summarize the above", only the whole prompt
counts. The record lies in the run's folder and never in the export, which gets published.
"""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from dflash_ddp.config import Settings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import checksum, digest, read_json, write_json
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.preparation import stored_corpora
from dflash_ddp.data.templates.chat_template import Template, template_of
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import checkpoint_of, locate
from dflash_ddp.reporting.trained_for import newest_state

FORMAT_VERSION = 1  # of the record
MOST_CONTEXTS = 8  # A question that training asked in more contexts than this does not identify a prompt.
_DECODED_AT_ONCE = 1024  # sequences
_TEXT_START = 128  # The prompt of plain text is half of its first so many tokens, as when it is held out.


@dataclass(frozen=True)
class TrainedPrompts:
    """A set of prompts, held as hashes of their text."""

    # [2, prompts] uint64, in rising order: the hash of the user's words, and the hash of the whole prompt.
    hashes: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), np.uint64))
    known: str = "none"  # how much of the drafter's training they cover: all, some or none

    @classmethod
    def of_sequences(cls, template: Template, sequences: Iterable[tuple[np.ndarray, np.ndarray]]) -> "TrainedPrompts":
        """Collect the prompts of training sequences, each of which is its token ids and its loss mask."""
        prompts = (_last_prompt(template, ids, mask) for ids, mask in sequences)
        parts = [cls().hashes]
        while batch := list(islice(prompts, _DECODED_AT_ONCE)):
            pairs = []
            for text in _decode_all(template, batch):
                for turn in _hash_turns(template, text):
                    pairs += [(words, turn.whole_prompt) for words in {turn.words_so_far, turn.last_words}]
            parts.append(np.array(pairs, np.uint64).T)
        return cls(_distinct(parts), "all")

    def holds(self, template: Template, prompt: list[int]) -> bool:
        return bool(self.hashes.size) and self.holds_text(template, _decode(template, prompt))

    def holds_text(self, template: Template, text: str) -> bool:
        """This is quicker than `holds`, but misses a prompt with images, or one that the tokenizer normalizes."""
        *_, turn = _hash_turns(template, text)
        first = np.searchsorted(self.hashes[0], np.uint64(turn.words_so_far), "left")
        end = np.searchsorted(self.hashes[0], np.uint64(turn.words_so_far), "right")
        contexts = self.hashes[1, first:end]
        return 0 < len(contexts) <= MOST_CONTEXTS or np.uint64(turn.whole_prompt) in contexts

    def joined(self, other: "TrainedPrompts", known: str) -> "TrainedPrompts":
        return TrainedPrompts(_distinct([self.hashes, other.hashes]), known)


@dataclass(frozen=True)
class RunPrompts:
    """What a run records in run_prompts.json."""

    corpus: str  # its fingerprint
    held_out: list[list[int]]
    trained: TrainedPrompts  # with those of drafter.init


def record_prompts(settings: Settings, corpus: Corpus) -> RunPrompts:
    """Write the record of a run that is starting. It outlives the corpus, and the run that drafter.init came from."""
    run = settings.run_dir
    recorded = _read_record(run)
    if not run.saved_checkpoints():
        prompts = _prompts_of_corpus(settings, corpus)
        if settings.drafter.init:
            inherited = prompts_trained_on(settings, settings.drafter.init)
            known = "all" if inherited.known == "all" else "some"
            prompts = replace(prompts, trained=prompts.trained.joined(inherited, known))
    elif recorded and recorded.corpus == corpus.fingerprint:
        return recorded
    else:
        prompts = _prompts_of_unrecorded_run(settings, run, corpus, ())
    write_record(run, prompts)
    return prompts


def record_segments(settings: Settings, segments: Sequence[Corpus]) -> RunPrompts:
    """Add the prompts of a run's later segments to its record. That must be done before they are trained on."""
    recorded = _read_record(settings.run_dir)
    if recorded is None:
        raise UserError(f"{settings.run_dir.run_prompts} is gone. The same command writes it again, and resumes.")
    if segments:
        recorded = _with_segments(settings, recorded, segments)
        write_record(settings.run_dir, recorded)
    return recorded


def prompts_trained_on(settings: Settings, drafter: str | Path, visited: tuple[Path, ...] = ()) -> TrainedPrompts:
    """Return what is known of a drafter's training prompts. `visited` ends a circular chain of drafter.init."""
    if run := run_of_drafter(settings, drafter):
        prompts = prompts_of_run(settings, run, visited)
        return prompts.trained if prompts else TrainedPrompts()
    # Other weights from the same corpus may be another step of that run, or a run with another drafter.init.
    provenance = read_provenance(locate(drafter, weights=False))
    for run in _runs_near(settings, drafter):
        has_its_corpus = provenance and provenance.corpus == corpus_fingerprint(run)
        if has_its_corpus and (prompts := prompts_of_run(settings, run, visited)):
            return replace(prompts.trained, known="some")
    return TrainedPrompts()


def prompts_of_run(settings: Settings, run: RunDir, visited: tuple[Path, ...] = ()) -> RunPrompts | None:
    """Read a run's prompts from its record, or from its corpus if an earlier release made it. None without either."""
    fingerprint = corpus_fingerprint(run)
    if not fingerprint or run.path.resolve() in visited:
        return None
    recorded = _read_record(run)
    if recorded and recorded.corpus == fingerprint:
        return recorded
    corpus = next(_stored_for(settings, run, fingerprint), None)
    return None if corpus is None else _prompts_of_unrecorded_run(settings, run, corpus, visited)


def corpora_of_run(settings: Settings, run: RunDir) -> list[Corpus]:
    """Return a run's corpus or its segments, as far as they can still be found."""
    fingerprints = newest_state(run).get("segments") or [corpus_fingerprint(run) or ""]
    found = {corpus.fingerprint: corpus for corpus in _stored_for(settings, run, *fingerprints)}
    return [found[fingerprint] for fingerprint in fingerprints if fingerprint in found]


def _stored_for(settings: Settings, run: RunDir, *fingerprints: str) -> Iterator[Corpus]:
    """Look in the data.cache_dir of these settings, and in the one that the run had."""
    saved_cache_dir = read_config(run).get("data", {}).get("cache_dir")
    for cache_dir in dict.fromkeys([settings.data.cache_dir, saved_cache_dir]):
        yield from stored_corpora(settings.with_values({"data.cache_dir": cache_dir}), run, *fingerprints)


def run_of_drafter(settings: Settings, drafter: str | Path) -> RunDir | None:
    """Find the run that made these very weights. It may lie around them, or be the one in output_dir."""
    if checkpoint := checkpoint_of(drafter):
        run = RunDir(checkpoint.path.resolve().parent.parent)
        return run if corpus_fingerprint(run) == read_json(checkpoint.state).get("corpus") else None
    runs = _runs_near(settings, drafter)
    if not runs:
        return None
    weights = drafter_checksum(drafter)
    for run in runs:
        if _has_weights(run.export, weights) or _has_weights(run.previous_export, weights):
            return run
    return None


def corpus_fingerprint(run: RunDir) -> str | None:
    """Return the fingerprint of a run's corpus, or None if the folder holds no run."""
    provenance = read_provenance(run.export)
    of_export = provenance.corpus if provenance else None
    return newest_state(run).get("corpus") or of_export or None


def drafter_checksum(drafter: str | Path) -> str:
    sums = [checksum(file) for file in sorted(locate(drafter).path.glob("*.safetensors"))]
    return sums[0] if len(sums) == 1 else digest(sums)


def _runs_near(settings: Settings, drafter: str | Path) -> list[RunDir]:
    """List the runs in output_dir and around the drafter's folder, which may be a link in either direction."""
    folder = locate(drafter, weights=False).path
    places = (settings.run_dir.path, folder.absolute().parent, folder.resolve().parent)
    distinct = dict.fromkeys(place.resolve() for place in places)
    return [run for run in map(RunDir, distinct) if corpus_fingerprint(run)]


def _has_weights(export: ExportDir, weights: str) -> bool:
    provenance = read_provenance(export)
    if not provenance:
        return False
    if provenance.checksum:
        return provenance.checksum == weights
    return export.weights.is_file() and checksum(export.weights) == weights  # The first release recorded no checksum.


def _prompts_of_corpus(settings: Settings, corpus: Corpus) -> RunPrompts:
    template = template_of(load_tokenizer(settings.target), settings.data)
    trained = TrainedPrompts.of_sequences(template, corpus.trained())
    return RunPrompts(corpus.fingerprint, corpus.held_out_prompts(), trained)


def _with_segments(settings: Settings, prompts: RunPrompts, segments: Sequence[Corpus]) -> RunPrompts:
    template = template_of(load_tokenizer(settings.target), settings.data)
    added = TrainedPrompts.of_sequences(template, chain.from_iterable(segment.trained() for segment in segments))
    return replace(prompts, trained=prompts.trained.joined(added, prompts.trained.known))


def _prompts_of_unrecorded_run(
    settings: Settings, run: RunDir, corpus: Corpus, visited: tuple[Path, ...]
) -> RunPrompts:
    """Such a run knew its drafter.init only by a path, which may hold another drafter by now. So not all is known."""
    prompts = _prompts_of_corpus(settings, corpus)
    if later := newest_state(run).get("segments", [])[1:]:
        found = [segment for each in later for segment in islice(stored_corpora(settings, run, each), 1)]
        prompts = _with_segments(settings, prompts, found)
        if len(found) < len(later):
            prompts = replace(prompts, trained=replace(prompts.trained, known="some"))
    init = newest_state(run).get("init") or read_config(run).get("drafter", {}).get("init")
    if not init:
        return prompts
    folder = Path(init).expanduser()
    inherited = TrainedPrompts()
    if folder.is_dir():
        inherited = prompts_trained_on(settings, folder, (*visited, run.path.resolve()))
    return replace(prompts, trained=prompts.trained.joined(inherited, "some"))


def write_record(run: RunDir, prompts: RunPrompts) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "corpus": prompts.corpus,
        "training_known": prompts.trained.known,
        "held_out": prompts.held_out,
        "trained": base64.b64encode(prompts.trained.hashes.astype("<u8").tobytes()).decode(),
    }
    write_json(run.run_prompts, record, indent=None)


def _read_record(run: RunDir) -> RunPrompts | None:
    if not run.run_prompts.exists():
        return None
    record = read_json(run.run_prompts)
    try:
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{run.run_prompts} was written by a newer dflash_ddp; upgrade to open it.")
        hashes = np.frombuffer(base64.b64decode(record["trained"]), "<u8").reshape(2, -1)
        return RunPrompts(record["corpus"], record["held_out"], TrainedPrompts(hashes, record["training_known"]))
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{run.run_prompts} does not hold a run's record of its prompts; move it elsewhere.") from error


class _TurnHashes(NamedTuple):
    words_so_far: int  # all that the user has said, through this turn
    last_words: int  # what the user says in this turn
    whole_prompt: int


def _hash_turns(template: Template, text: str) -> Iterator[_TurnHashes]:
    """Hash each of the user's turns in a rendered conversation. Plain text is one turn."""
    answer_header, user_header = _headers(template, text)
    if not answer_header:
        of_text = xxhash.xxh3_64_intdigest(text.encode())
        yield _TurnHashes(of_text, of_text, of_text)
        return
    so_far = xxhash.xxh3_64()
    whole = xxhash.xxh3_64()
    for place, piece in enumerate(text.split(answer_header)[:-1]):
        whole.update(piece.encode())
        if place == 0 or user_header in piece:  # Any other piece ends in a tool's result.
            question = piece.rpartition(user_header)[2] if user_header else piece
            words = question.strip().encode() + b"\0"
            so_far.update(words)
            yield _TurnHashes(so_far.intdigest(), xxhash.xxh3_64_intdigest(words), whole.intdigest())


def _headers(template: Template, text: str) -> tuple[str, str]:
    """Return what stands before an answer and before a question, in any mode. Both are empty if the text is no chat."""
    if not template.tokenizer.chat_template:
        return "", ""
    answer_header = re.split("</?think>", template.habits.header)[0]
    if not answer_header.strip() or answer_header not in text:
        return "", ""
    # The user's header may begin with the end of the marker before it, which a system prompt would separate from it.
    return answer_header, re.sub(r"^[^<\[]*>", "", template.habits.user_header)


def _last_prompt(template: Template, ids: np.ndarray, mask: np.ndarray) -> list[int]:
    """Return all that precedes the last answer. If every token has loss, that is a whole chat, or a text's start."""
    starts = np.flatnonzero(mask[1:] & ~mask[:-1]) + 1
    if len(starts):
        return ids[: starts[-1]].tolist()
    if any(_headers(template, _decode(template, ids.tolist()))):
        return ids.tolist()
    return ids[: max(1, min(len(ids), _TEXT_START) // 2)].tolist()


def _decode(template: Template, ids: list[int]) -> str:
    return _decode_all(template, [ids])[0]


def _decode_all(template: Template, prompts: list[list[int]]) -> list[str]:
    """An image becomes its id in digits, so the same words about another image are another prompt."""
    decode = partial(template.tokenizer.backend_tokenizer.decode_batch, skip_special_tokens=False)
    if all(min(ids, default=0) >= 0 for ids in prompts):
        return decode(prompts)
    texts = []
    for ids in prompts:
        stretches = [list(stretch) for _, stretch in groupby(ids, key=lambda token: min(token, 0))]
        texts.append("".join(str(each[0]) if each[0] < 0 else decode([each])[0] for each in stretches))
    return texts


def _distinct(parts: list[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.unique(np.concatenate(parts, axis=1), axis=1))
