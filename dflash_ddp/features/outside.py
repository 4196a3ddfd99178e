"""Opening the hidden states that features.url or features.path names."""

import socket
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.features.served import ServedStates
from dflash_ddp.features.state_store import StateStore, shard_files


def outside_layers(settings: Settings, spec: DrafterSpec) -> list[int]:
    """The taps, and the last layer whatever the loss: the self-check and exact acceptance need it too."""
    facts = load_facts(settings.target)
    return spec.target_layer_ids + [facts.layers - 1] * (facts.residual_streams == 1)


def store_folder(settings: Settings) -> Path:
    return Path(str(settings.features.path)).expanduser()


def open_states(settings: Settings, spec: DrafterSpec, rank: int) -> AbstractContextManager[Any]:
    """It refuses a source that lacks this drafter's layers."""
    layers = outside_layers(settings, spec)
    if settings.features.url is not None:
        owner = digest([socket.gethostname(), settings.run_dir.path.resolve(), settings.features.path, rank])
        return closing(ServedStates(settings, layers, owner))
    store = StateStore(store_folder(settings))
    require_layers(store, layers)
    for path in shard_files(store.folder):
        store.open_shard(path)
    return closing(store)


def require_layers(store: StateStore, layers: list[int]) -> None:
    if not set(layers) <= set(stored := store.manifest.layers):
        raise UserError(
            f"features.path={store.folder} holds the layers {stored} of {store.manifest.target_name}, but this drafter "
            f"needs {layers}. Set drafter.target_layer_ids to some of {stored[:-1]}, or capture into another folder."
        )
