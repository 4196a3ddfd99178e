"""Settings as they are stored: writing them without secrets, reading them back, and migrating those of older runs.

A run stores every key of the release that began it. A key that was added later gets its value from `BEFORE_THE_KEY`,
and never from its default. That leaves every default free to change.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from functools import lru_cache
from io import StringIO
from typing import Any

from omegaconf import OmegaConf
from yaml import YAMLError

from dflash_ddp.config import SECTIONS, Settings
from dflash_ddp.core.command_lines import escaped, without_credentials, without_secrets
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.run_dir import RunDir, are_saved_settings, has_held_a_run

# Each key that the first release lacked has the value here that reproduces what runs did before the key existed.
# These values must never change.
BEFORE_THE_KEY: Mapping[str, Any] = {
    "target.fp8_tolerance": None,
    "target.merged_dir": None,
    "features.url": None,
    "features.path": None,
    "features.precision": "bf16",
    "features.rows_ahead": 4,
    "features.concurrency": 16,
    "features.timeout_s": 120.0,
    "features.retries": 4,
    "features.patience_s": 300.0,
    "features.vllm_args": [],
    "data.synthesize": None,
    "data.limit": None,
    "data.weights": None,
    "data.deduplicate": True,
    "data.split_limit": 32,
    "data.image_root": None,
    "data.max_pixels": None,
    "data.fetch_images": False,
    "drafter.heads": None,
    "drafter.kv_heads": None,
    "drafter.mlp_size": None,
    "drafter.yarn_factor": None,
    "drafter.yarn_length": None,
    "train.min_steps": 0,
    "train.fit_to_data": [],
    "train.momentum": 0.95,
    "train.initialization": "random",
    "train.anchors": "random",
    "train.lr_steps": None,
    "train.dpace_alpha": 0.5,
    "train.feature_loss": 0.0,
    "train.guard": False,
    "train.gpu_hours": None,
    "topology.generators": None,
    "topology.shard_optimizer": True,
    "distributed.idle_s": 1800.0,
    "regenerate.share": None,
    "regenerate.in_train": None,
    "regenerate.engine": "transformers",
    "regenerate.precision": "bf16",
    "regenerate.vllm_args": [],
    "regenerate.vllm_concurrency": 256,
    "evaluate.name": None,
    "evaluate.suites": [],
    "evaluate.suite_dir": None,
    "evaluate.group_by": None,
    "evaluate.drafts": [1, 2, 3, 5, 7, 11, 15],
    "evaluate.decoded": 4,
    "evaluate.variant": None,
    "evaluate.baseline_url": None,
    "evaluate.concurrency": [1, 4, 16],
    "evaluate.requests_per_client": 8,
    "refresh.min_records": 100,
    "plan.answer_tokens": 512,
    "plan.gpu_hours": None,
    "plan.disk_gb_s": 3.0,
    "plan.server_gb_s": 0.7,
}


def with_later_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Complete a stored run's values, which are named by dotted key, with the keys that its release lacked."""
    return deepcopy({**BEFORE_THE_KEY, **stored})


def dotted(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of the nested form that YAML has, by dotted key."""
    values: dict[str, Any] = {}
    for name, value in sections.items():
        is_empty_section = name in SECTIONS and value is None
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner_value for key, inner_value in value.items()}
        elif not is_empty_section:
            values[str(name)] = value
    return values


def shareable(settings: Settings) -> dict[str, Any]:
    """Return the settings as nested dicts, without the passwords and queries of URLs or secret arguments for vLLM."""
    sections = asdict(settings)
    for name, key in (("features", "url"), ("regenerate", "url"), ("evaluate", "url"), ("evaluate", "baseline_url")):
        sections[name][key] = without_credentials(sections[name][key])
    for name in ("features", "regenerate"):
        sections[name]["vllm_args"] = without_secrets(sections[name]["vllm_args"])
    return sections


def to_yaml(settings: Settings) -> str:
    """Return the text that a run saves and that --cfg prints. It holds no secrets."""
    return OmegaConf.to_yaml(escaped(shareable(settings)))


@lru_cache(maxsize=8)
def _parse_yaml(text: str) -> Any:
    """One command reads the same config.yaml many times, and OmegaConf is slow to parse it."""
    return OmegaConf.to_container(OmegaConf.load(StringIO(text)))


def read_config(run: RunDir) -> dict[str, Any]:
    """Return the sections of a run's saved settings, or an empty dict if there are none.

    In a folder that has never held a run, a file of that name is the user's own config, and is not read.
    """
    if not (run.config.is_file() and has_held_a_run(run)):
        return {}
    try:
        sections: Any = deepcopy(_parse_yaml(run.config.read_text(encoding="utf-8")))
        if not are_saved_settings(sections):
            raise ValueError("a run saves every section, and no defaults list")
        return sections
    except (OSError, ValueError, TypeError, YAMLError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(
            f"{run.config} does not hold a run's settings ({reason}); fix it or change output_dir."
        ) from error
