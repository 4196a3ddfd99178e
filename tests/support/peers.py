"""Other trainers' code, as oracles. Their initialisers import engines and servers, so those are stepped round."""

import importlib
import importlib.util
import sys
import types
from unittest.mock import MagicMock


def specforge(module):
    root = importlib.util.find_spec("specforge").submodule_search_locations[0]
    for name in ("modeling", "modeling.draft", "algorithms", "algorithms.common"):
        bare = sys.modules.setdefault(f"specforge.{name}", types.ModuleType(name))
        bare.__path__ = [f"{root}/{name.replace('.', '/')}"]
    return importlib.import_module(f"specforge.{module}")


def speculators(module):
    sys.modules.setdefault("speculators.train.data", MagicMock(BatchType=dict))
    return importlib.import_module(f"speculators.{module}")


def specforge_model(config, **nested):
    """SpecForge's drafter for one of our config.json files. It wants DSpark's keys inside dflash_config."""
    from transformers import Qwen3Config

    dspark = {key: config[key] for key in config if key.startswith(("markov_", "enable_conf", "confidence_"))}
    flat = {key: value for key, value in config.items() if key not in (*dspark, "dtype", "sample_from_anchor")}
    built = Qwen3Config(**flat | {"dflash_config": config["dflash_config"] | dspark | nested})
    built._attn_implementation = "sdpa"
    if dspark:
        return specforge("modeling.draft.dspark").DSparkDraftModel(built)
    return specforge("modeling.draft.dflash").DFlashDraftModel(built)
