"""Hidden states from vLLM servers. Every reply is checked, and every server is held to the target's own head."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import read_json
from dflash_ddp.core.pretrained import canonical_name, load_facts
from dflash_ddp.core.tensor_file import Entry, bytes_of, read_header, read_rows, read_whole
from dflash_ddp.distributed.watchdog import Pace
from dflash_ddp.engines.endpoints import KEY_VARIABLE, client_options, completions_endpoint, key_header, quoted
from dflash_ddp.engines.hidden_states import RECORD, RequestFiles, layer_ids, written
from dflash_ddp.features.read_ahead import Staged
from dflash_ddp.features.server_pool import BadReply, ServerPool
from dflash_ddp.target.loading import read_final_norm, read_vocabulary

PROBE, TOP_K = np.arange(48, 112, 4), 20  # Any target has these tokens, and vLLM gives at most so many.
SWEEP_EVERY, UPLOADED_TOKENS = 256, 2048
# The model's own generation_config must not bend an answer.
GREEDY = {"temperature": 0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Columns(NamedTuple):
    """What a server writes for each token."""

    ids: tuple[int, ...]
    dtype: torch.dtype


class ServedStates:
    pace: Pace = "patient"  # Requests have a timeout of their own, which names the server.

    def __init__(self, settings: Settings, layers: Sequence[int], owner: str) -> None:
        """It checks all servers. `layers` end in the last one, where the target has one residual stream."""
        self._target, self._keys, self._facts = settings.target, settings.features, load_facts(settings.target)
        given, self.threads, self._needed = self._keys.url, self._keys.concurrency, layer_ids(layers)
        urls = [
            completions_endpoint(url, "features.url")
            for url in (given if isinstance(given, list) and given else [given])
        ]
        self._vocabulary, self._norm = read_vocabulary(self._target, self._facts), read_final_norm(self._target)
        self._files, self._requests, self._lock = RequestFiles(owner), count(), threading.Lock()
        self._client = httpx.Client(
            headers=key_header(),
            timeout=self._keys.timeout_s,
            limits=httpx.Limits(max_connections=None),
            **client_options(*urls),
        )
        self._columns: Columns | None = None
        self._folders: dict[str, Path] = {}  # where each server wrote when it was last checked
        self.notes: list[str] = []  # what could not be verified
        self._pool = ServerPool(urls, self._check, self._keys)
        try:
            self._pool.check_all()
        except UserError:
            self.close()
            raise

    def staging(self, layers: Sequence[int], tokens: int, pinned: bool) -> Staged:
        assert self._columns
        shape = tokens, len(self._columns.ids), self._facts.hidden_size
        return {"states": torch.empty(shape, dtype=self._columns.dtype, pin_memory=pinned)}

    def read(self, token_ids: np.ndarray, into: Staged) -> None:
        # A request must leave room for one more token. Nothing is learnt from a conversation's last state.
        tokens = min(len(token_ids), self._facts.max_positions - 1)
        into["states"][tokens:] = 0

        def request(url: str) -> None:
            with self._completion(url, token_ids[:tokens]) as (_, folder, descriptor, states):
                if folder != self._folders[url]:
                    raise BadReply("it was started again")
                _require_finite(read_rows(descriptor, states, 0, into["states"][:tokens]))

        self._pool.ask(request)

    def unpack(self, staged: Staged, layers: Sequence[int], out: Tensor) -> None:
        assert self._columns
        for part, filled in zip(staged["states"].split(UPLOADED_TOKENS), out.split(UPLOADED_TOKENS), strict=True):
            part = part.to(out.device, non_blocking=True)
            for layer_id, column in zip(layer_ids(layers), filled.unbind(1), strict=True):
                state = part[:, self._columns.ids.index(layer_id)]
                column.copy_(self._norm(state) if layer_id == self._facts.layers else state)

    def greedy_answer(self, prompt: Sequence[int], most_tokens: int) -> list[int]:
        limit = min(most_tokens, self._facts.max_positions - len(prompt))

        def request(url: str) -> list[int]:
            with self._completion(url, np.array(prompt), max_tokens=limit, return_token_ids=True) as (reply, *_):
                return list(reply["choices"][0]["token_ids"])

        return self._pool.ask(request)

    def close(self) -> None:
        self._pool.close()
        self._files.close(tidy=not self._pool.has_failed)
        self._client.close()

    @contextmanager
    def _completion(self, url: str, token_ids: np.ndarray, **options: Any) -> Iterator[tuple[Any, Path, int, Entry]]:
        """The reply; and its file's folder, descriptor and states, which are those of these very tokens."""
        if next(self._requests) % SWEEP_EVERY == 1:  # The first reply has shown the folder.
            self._files.sweep()
        with self._files.request() as request_id:
            body = {"prompt": token_ids.tolist(), "max_tokens": 1, "request_id": request_id} | GREEDY | options
            reply, path = self._post(url, body)
            self._files.watch(path.parent)
            try:
                with written(path, self._keys.timeout_s) as descriptor:
                    entries = read_header(descriptor)
                    states = entries["hidden_states"]
                    if states.shape[0] != len(token_ids) or len(states.shape) != 3:
                        raise ValueError(f"it has {list(states.shape)} for {len(token_ids)} tokens")
                    if not np.array_equal(read_whole(descriptor, entries["token_ids"]), token_ids):
                        raise ValueError("it is of other tokens")
                    yield reply, path.parent, descriptor, states
            except OSError as error:
                raise BadReply(
                    f"{error.filename or path}: {error.strerror}. Server and trainer need one user, and one file "
                    "system with locks and free space"
                ) from None
            except (ValueError, LookupError, TypeError) as error:
                raise BadReply(f"its reply and {path.name} are unusable: {error}") from None

    def _post(self, url: str, body: dict[str, Any]) -> tuple[Any, Path]:
        try:
            response = self._client.post(url, json=body)
        except httpx.TimeoutException:
            raise BadReply(f"no reply within features.timeout_s={self._keys.timeout_s:g}") from None
        except (httpx.RequestError, RuntimeError) as error:  # The latter, once the client is closed.
            raise BadReply(quoted(f"{type(error).__name__} {error}")) from None
        status, said = response.status_code, f"HTTP {response.status_code} {quoted(response.text)}"
        if status in (408, 409, 429) or status >= 500:
            raise BadReply(said)
        if status != 200:
            room = f"Its --max-model-len must be at least {len(body['prompt']) + body['max_tokens']}"
            remedy = {400: room, 401: f"Set {KEY_VARIABLE} to its key"}.get(status, "Check features.url")
            raise UserError(f"{url} said: {said}\n{remedy}.")
        try:
            path = Path((reply := response.json())["kv_transfer_params"]["hidden_states_path"])
        except (ValueError, LookupError, TypeError):
            path = Path()
        if path.suffix != ".safetensors":
            raise BadReply("its reply names no file of hidden states; start it as launch/vllm.sh does")
        return reply, path

    def _check(self, url: str) -> None:
        with self._completion(url, PROBE, logprobs=TOP_K, return_tokens_as_token_ids=True) as completion:
            reply, folder, descriptor, entry = completion
            states = _require_finite(read_whole(descriptor, entry))
            top = reply["choices"][0]["logprobs"]["top_logprobs"][0]
            theirs = {int(token.removeprefix("token_id:")): float(value) for token, value in top.items()}
        another = f"{url} does not serve target.name={self._target.name}"
        if states.shape[2] != self._facts.hidden_size or max(theirs) >= self._facts.vocab_size:
            raise UserError(f"The self-check failed: {another}, but a model of another size.")
        columns = Columns(self._layer_ids(url, folder, states.shape[1]), states.dtype)
        if self._facts.layers not in self._needed:
            self._note(f"{url} gives no last hidden state for this family, so its model is unverified.")
        elif (gap := self._gap(states[-1, -1], theirs)) > (0.01 if states.dtype == torch.float32 else 0.15):
            raise UserError(
                f"The self-check failed: {another}, or its last layer id is not {self._facts.layers}. Its "
                f"log-probabilities are {gap:.2f} nats from those that the target's head gives for its last state."
            )
        if canonical_name(name := str(reply.get("model"))) != canonical_name(self._target.name):
            self._note(f"{url} calls its model {quoted(name)}. A fine-tune with the target's head would go unnoticed.")
        with self._lock:
            self._columns, self._folders[url] = self._columns or columns, folder
        if columns != self._columns:
            raise UserError(f"{url} gives {columns}, where features.url gave {self._columns}; start all servers alike.")

    def _layer_ids(self, url: str, folder: Path, columns: int) -> tuple[int, ...]:
        """No reply names them."""
        if not (ids := sorted(read_json(folder / RECORD).get("layer_ids", []))):
            ids = self._needed
            self._note(
                f"The layers that {url} gives are unverified, since {folder} has no {RECORD}. Its "
                f"eagle_aux_hidden_state_layer_ids must be {ids}, or the drafter will be useless."
            )
        if len(ids) != columns or not set(self._needed) <= set(ids):
            recorded = "" if ids is self._needed else f", recorded as {ids}"
            raise UserError(
                f"{url} gives {columns} layers{recorded}. This drafter needs "
                f"eagle_aux_hidden_state_layer_ids={self._needed}: each tap plus one, then the number of layers."
            )
        return tuple(ids)

    def _gap(self, last_state: Tensor, theirs: dict[int, float]) -> float:
        """The mean difference in the top-k log-probabilities, apart from their common normalizer."""
        ours = self._vocabulary.logits_of(self._norm(last_state), torch.tensor(list(theirs)))
        differences = ours - torch.tensor(list(theirs.values()))
        return float((differences - differences.mean()).abs().mean().nan_to_num(torch.inf))

    def _note(self, note: str) -> None:
        self.notes += [note] * (note not in self.notes)


def _require_finite(states: Tensor) -> Tensor:
    """By the bits, where only NaN and infinity have a full exponent: torch's own test is ten times as slow."""
    size, infinity = states.itemsize, torch.tensor([torch.inf, -torch.inf], dtype=states.dtype)
    for kind, limit in zip("iu", infinity.split(1), strict=True):
        if bytes_of(states).view(f"{kind}{size}").max() >= bytes_of(limit).view(f"{kind}{size}")[0]:
            raise ValueError("it has NaN or infinite states")
    return states
