"""Hidden states from vLLM servers. Every reply is checked, and every server is checked against the target's head."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import read_json
from dflash_ddp.core.pretrained import canonical_name, load_facts
from dflash_ddp.distributed.health import Pace
from dflash_ddp.engines import image_requests
from dflash_ddp.engines.client import BadReply, OutOfTries, PooledServer, RetryPolicy, ServerPool
from dflash_ddp.engines.endpoints import KEY_VARIABLE, api_key, completions_endpoint, listed, quoted, root_of
from dflash_ddp.engines.hidden_states import RECORD, RequestFiles, layer_ids, written
from dflash_ddp.features.tensor_file import Entry, bytes_of, read_header, read_rows, read_whole
from dflash_ddp.images.marks import has_images
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.target.loading import read_final_norm, read_vocabulary

PROBE = np.arange(48, 112, 4)  # This is the prompt of the self-check. Every target has these tokens.
TOP_K = 20  # vLLM gives at most this many log-probabilities.
SWEEP_EVERY = 256  # Files that nobody waits for are removed after this many replies.
UPLOADED_TOKENS = 2048  # States go to the GPU in pieces of this size.
# The penalties are spelt out, so that the model's own generation_config cannot change an answer.
GREEDY = {"temperature": 0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}

Result = TypeVar("Result")


class Columns(NamedTuple):
    """The layers that a server writes for each token, by vLLM's ids, and their dtype."""

    ids: tuple[int, ...]
    dtype: torch.dtype


class _Completion(NamedTuple):
    """A server's reply, and the open file of hidden states that it names."""

    reply: Any
    folder: Path
    descriptor: int
    states: Entry


class _Probed(NamedTuple):
    """What a server made of the self-check's prompt."""

    model: str
    folder: Path
    states: Tensor  # [tokens, layers, hidden]
    log_probabilities: dict[int, float]  # These are the top-k for the next token, by token id.


class ServedStates:
    """The `HostStates` of the servers in features.url."""

    pace: Pace = "patient"  # Requests have a timeout of their own, which names the server.

    def __init__(self, settings: Settings, layers: Sequence[int], owner: str) -> None:
        """Checks all servers. `layers` end in the target's last layer, if it has one residual stream."""
        keys = settings.features
        urls = [completions_endpoint(url, "features.url") for url in listed(keys.url)]
        self.threads = keys.concurrency
        self.notes: list[str] = []  # These say what could not be verified.
        self._target = settings.target
        self._images = ImageTokens(settings)
        self._facts = load_facts(settings.target)
        self._vocabulary = read_vocabulary(self._target, self._facts)
        self._norm = read_final_norm(self._target)
        self._needed_ids = layer_ids(layers)
        self._timeout_s = keys.timeout_s
        self._columns: Columns | None = None
        self._folders: dict[str, Path] = {}  # This says where each server wrote when it was last checked.
        self._files = RequestFiles(owner)
        self._replies = count()
        self._file_readers = ThreadPoolExecutor(keys.concurrency + len(urls))  # Each server's check may need one too.
        policy = RetryPolicy("features", keys.retries, keys.timeout_s, patience_s=keys.patience_s)
        self._pool = ServerPool(urls, policy, api_key(), self._check)
        try:
            self._check_all()
        except BaseException:
            self.close()
            raise

    def staging(self, layers: Sequence[int], tokens: int, pinned: bool) -> dict[str, Tensor]:
        assert self._columns
        shape = (tokens, len(self._columns.ids), self._facts.hidden_size)
        return {"states": torch.empty(shape, dtype=self._columns.dtype, pin_memory=pinned)}

    def read(self, token_ids: np.ndarray, into: dict[str, Tensor]) -> None:
        # A request must leave room for one more token. Nothing is learnt from a conversation's last state.
        tokens = min(len(token_ids), self._facts.max_positions - 1)
        into["states"][tokens:] = 0

        async def attempt(server: PooledServer) -> None:
            def copy_states(completion: _Completion) -> None:
                if completion.folder != self._folders[server.url]:
                    raise BadReply("it was started again")
                _require_finite(read_rows(completion.descriptor, completion.states, 0, into["states"][:tokens]))

            await self._complete(server, token_ids[:tokens], copy_states)

        self._ask(attempt)

    def unpack(self, staged: dict[str, Tensor], layers: Sequence[int], out: Tensor) -> None:
        assert self._columns
        for part, filled in zip(staged["states"].split(UPLOADED_TOKENS), out.split(UPLOADED_TOKENS), strict=True):
            part = part.to(out.device, non_blocking=True)
            for layer_id, column in zip(layer_ids(layers), filled.unbind(1), strict=True):
                state = part[:, self._columns.ids.index(layer_id)]
                column.copy_(self._norm(state) if layer_id == self._facts.layers else state)

    def greedy_answer(self, prompt: Sequence[int], most_tokens: int) -> list[int]:
        limit = min(most_tokens, self._facts.max_positions - len(prompt))

        def answer_in(completion: _Completion) -> list[int]:
            return list(completion.reply["choices"][0]["token_ids"])

        async def attempt(server: PooledServer) -> list[int]:
            return await self._complete(server, np.array(prompt), answer_in, max_tokens=limit, return_token_ids=True)

        return self._ask(attempt)

    def close(self) -> None:
        self._pool.close()
        self._file_readers.shutdown(wait=False, cancel_futures=True)
        self._files.close(tidy=not self._pool.has_abandoned_requests)

    def _ask(self, attempt: Callable[[PooledServer], Awaitable[Result]]) -> Result:
        try:
            return self._pool.submit(self._pool.ask, attempt).result()
        except OutOfTries as failure:
            raise UserError(
                f"No hidden states for a conversation came in {counted(failure.tries, 'try', 'tries')} "
                f"(features.retries). The last try failed at {failure.server.url}: {failure.fault}."
            ) from None

    async def _complete(
        self, server: PooledServer, token_ids: np.ndarray, use: Callable[[_Completion], Result], **options: Any
    ) -> Result:
        """Sends one request, and calls `use` on its file. That happens in a thread, so other requests go on."""
        with self._files.request() as request_id:
            sampling: dict[str, Any] = {"max_tokens": 1} | GREEDY | options
            room = len(token_ids) + sampling["max_tokens"]
            if has_images(token_ids):
                sampling.pop("return_token_ids", None)
                body = await asyncio.to_thread(image_requests.request_body, self._images, token_ids, sampling)
                url = root_of(server.url) + image_requests.PATH
                reply, path = await self._post(server, url, body | {"request_id": request_id}, room)
                image_requests.require_our_prompt(self._images, token_ids, reply.get("prompt_token_ids") or [], url)
                token_ids = np.array(self._images.plain(token_ids))
            else:
                body = {"prompt": token_ids.tolist(), "request_id": request_id} | sampling
                reply, path = await self._post(server, server.url, body, room)
            return await asyncio.wrap_future(self._file_readers.submit(self._use_file, reply, path, token_ids, use))

    async def _post(self, server: PooledServer, url: str, body: dict[str, Any], tokens: int) -> tuple[Any, Path]:
        """Returns the server's reply, and the path of the hidden states that it names."""
        response = await self._pool.post(server, url, body)
        if response.status_code != 200:
            self._pool.raise_if_transient(response)
            remedies = {
                400: f"Its --max-model-len must be at least {tokens}",
                401: f"Set {KEY_VARIABLE} to its key",
            }
            remedy = remedies.get(response.status_code, "Check features.url")
            if url != server.url and response.status_code != 401:
                remedy += f". {image_requests.REMEDY}"
            raise UserError(f"{server.url} said: {self._pool.describe(response)}\n{remedy}.")
        try:
            reply = response.json()
            path = Path(reply["kv_transfer_params"]["hidden_states_path"])
        except (ValueError, LookupError, TypeError):
            path = Path()
        if path.suffix != ".safetensors":
            raise BadReply("its reply names no file of hidden states; start it as launch/vllm.sh does")
        return reply, path

    def _use_file(self, reply: Any, path: Path, token_ids: np.ndarray, use: Callable[[_Completion], Result]) -> Result:
        """Checks that the file holds the states of these very tokens, calls `use` on it, and removes it."""
        self._files.watch(path.parent)
        if next(self._replies) % SWEEP_EVERY == 0:
            self._files.sweep()
        try:
            with written(path, self._timeout_s) as descriptor:
                entries = read_header(descriptor)
                states = entries["hidden_states"]
                if states.shape[0] != len(token_ids) or len(states.shape) != 3:
                    raise ValueError(f"it has {list(states.shape)} for {counted(len(token_ids), 'token')}")
                if not np.array_equal(read_whole(descriptor, entries["token_ids"]), token_ids):
                    raise ValueError("it is of other tokens")
                return use(_Completion(reply, path.parent, descriptor, states))
        except OSError as error:
            raise BadReply(
                f"{error.filename or path}: {error.strerror}. The server and the trainer must run as one user, and "
                "share a file system that has locks and free space"
            ) from None
        except (ValueError, LookupError, TypeError) as error:
            raise BadReply(f"its reply and {path.name} are unusable: {error}") from None

    def _check_all(self) -> None:
        try:
            self._pool.submit(self._pool.check_all).result()
        except OutOfTries as failure:
            raise UserError(f"features.url: {failure.server.url} supplies no hidden states: {failure.fault}.") from None

    async def _check(self, server: PooledServer) -> None:
        """Checks that a server runs the target, and hands out the same layers as the other servers."""
        url = server.url
        probed = await self._complete(server, PROBE, _read_probe, logprobs=TOP_K, return_tokens_as_token_ids=True)
        _, layers, hidden_size = probed.states.shape
        failed = f"The self-check failed: {url} does not serve target.name={self._target.name}"
        if hidden_size != self._facts.hidden_size or max(probed.log_probabilities) >= self._facts.vocab_size:
            raise UserError(f"{failed}, but a model of another size.")
        columns = Columns(self._layer_ids(url, probed.folder, layers), probed.states.dtype)

        if self._facts.layers in self._needed_ids:
            gap = self._gap(probed.states[-1, -1], probed.log_probabilities)
            tolerance = 0.01 if columns.dtype == torch.float32 else 0.15
            if gap > tolerance:
                raise UserError(
                    f"{failed}, or its last layer id is not {self._facts.layers}. Its log-probabilities are "
                    f"{gap:.2f} nats from those that the target's head gives for its last state."
                )
        else:
            self._note(f"{url} gives no last hidden state for this family, so its model is unverified.")
        if canonical_name(probed.model) != canonical_name(self._target.name):
            name = quoted(probed.model)
            self._note(f"{url} calls its model {name}. A fine-tune with the target's head would go unnoticed.")

        self._folders[url] = probed.folder
        self._columns = self._columns or columns
        if columns != self._columns:
            raise UserError(f"{url} gives {columns}, where features.url gave {self._columns}; start all servers alike.")

    def _layer_ids(self, url: str, folder: Path, columns: int) -> tuple[int, ...]:
        """Returns the ids of a server's layers. No reply names them, so they come from the record in its folder."""
        recorded = sorted(read_json(folder / RECORD).get("layer_ids", []))
        ids = recorded or self._needed_ids
        if not recorded:
            self._note(
                f"The layers that {url} gives are unverified, since {folder} has no {RECORD}. Its "
                f"eagle_aux_hidden_state_layer_ids must be {ids}, or the drafter will be useless."
            )
        if len(ids) != columns or not set(self._needed_ids) <= set(ids):
            as_recorded = f", recorded as {recorded}" if recorded else ""
            raise UserError(
                f"{url} gives {counted(columns, 'layer')}{as_recorded}. This drafter needs "
                f"eagle_aux_hidden_state_layer_ids={self._needed_ids}: each tap plus one, then the number of layers."
            )
        return tuple(ids)

    def _gap(self, last_state: Tensor, theirs: dict[int, float]) -> float:
        """Returns the mean difference in the top-k log-probabilities, apart from their common normalizer."""
        ours = self._vocabulary.logits_of(self._norm(last_state), torch.tensor(list(theirs)))
        differences = ours - torch.tensor(list(theirs.values()))
        return float((differences - differences.mean()).abs().mean().nan_to_num(torch.inf))

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


def _read_probe(completion: _Completion) -> _Probed:
    states = _require_finite(read_whole(completion.descriptor, completion.states))
    top = completion.reply["choices"][0]["logprobs"]["top_logprobs"][0]
    log_probabilities = {int(token.removeprefix("token_id:")): float(value) for token, value in top.items()}
    return _Probed(str(completion.reply.get("model")), completion.folder, states, log_probabilities)


def _require_finite(states: Tensor) -> Tensor:
    """Raises ValueError for NaN or infinite states. It compares bits, since torch's own test is ten times as slow.

    Only NaN and infinity have a full exponent. So the positive ones are the largest values when read as signed
    integers, and the negative ones are the largest when read as unsigned integers.
    """
    for signedness, infinity in (("i", torch.inf), ("u", -torch.inf)):
        integers = f"{signedness}{states.itemsize}"
        limit = bytes_of(torch.tensor([infinity], dtype=states.dtype)).view(integers)[0]
        if bytes_of(states).view(integers).max() >= limit:
            raise ValueError("it has NaN or infinite states")
    return states
