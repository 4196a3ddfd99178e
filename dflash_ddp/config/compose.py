"""From a command line to settings: schema, then recipe, then the run's saved settings, then what was typed."""

import difflib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import check_ranges, walk
from dflash_ddp.config.target import DEFAULT_TARGET
from dflash_ddp.errors import UserError
from dflash_ddp.pretrained import load_facts

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout

# Layers times width squared of each recipe's own target.
RECIPE_SIZES = {"smollm2": 30 * 576**2, "qwen3_4b": 36 * 2560**2, "qwen3_8b": 36 * 4096**2, "qwen3_6_27b": 64 * 5120**2}


# A command's own defaults, which come from files. It is told the keys that the user gave, and must leave those.
Adopt = Callable[[Settings, list[str]], None]


def from_command_line(adopt: Adopt | None = None) -> Settings | None:
    """None when Hydra answered one of its own flags, such as --cfg."""
    ConfigStore.instance().store(name="schema", node=Settings)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, in place of printing them on every rank.
    composed: list[tuple[DictConfig, list[str]]] = []

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def entry(config: DictConfig) -> None:
        given = [override.lstrip("+~").partition("=")[0] for override in HydraConfig.get().overrides.task]
        composed.append((config, given))

    try:
        entry()
        return _settle(*composed[0], adopt) if composed else None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_explain(error)) from error


def to_yaml(settings: Settings) -> str:
    return OmegaConf.to_yaml(OmegaConf.structured(settings))


def _settle(config: DictConfig, given: list[str], adopt: Adopt | None) -> Settings:
    settings = _typed(config)
    check_ranges(settings)
    saved = _saved_run(settings, given)
    if saved is not None:
        settings = _typed(_with_given(saved, config, given))
    elif "recipe" not in given and settings.target.name != DEFAULT_TARGET:
        settings = _typed(_with_given(_nearest_recipe(settings), config, given))
    settings.output_dir = str(settings.run_dir)
    if adopt:
        adopt(settings, given)
    if (
        settings.drafter.kind == "dspark"
        and "train.loss" not in given
        and not (saved and saved.drafter.kind == "dspark")
    ):
        settings.train.loss = "dspark"
    settings.check()
    return settings


def _typed(config: Any) -> Settings:
    """Merging into the schema once more is what catches `+typo=1`."""
    merged = OmegaConf.merge(OmegaConf.structured(Settings), OmegaConf.to_container(config, resolve=True))
    return cast(Settings, OmegaConf.to_object(merged))


def _with_given(base: Any, config: DictConfig, given: list[str]) -> Any:
    for name in given:
        OmegaConf.update(base, name, OmegaConf.select(config, name), force_add=True)
    return base


def _saved_run(settings: Settings, given: list[str]) -> Any:
    """The settings of the run in output_dir, unless the user asks for another recipe or target."""
    path = settings.run_dir / "config.yaml"
    if not path.is_file():
        return None
    try:
        saved = OmegaConf.merge(OmegaConf.structured(Settings), OmegaConf.load(path))
    except (OmegaConfBaseException, YAMLError, UnicodeError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{path} does not hold a run's settings ({reason}); mend it or change output_dir.") from error
    if "recipe" in given and saved.recipe != settings.recipe:
        return None
    if "target.name" in given and saved.target.name != settings.target.name:
        return None
    saved.output_dir = str(settings.run_dir)  # The folder may have moved.
    if "train.epochs" in given:
        saved.train.steps = None  # It would silently outrank the epochs that were just asked for.
    if (saved.topology.drafters or 0) >= int(os.environ.get("WORLD_SIZE", 1)):
        saved.topology.drafters = None  # That split belonged to a larger launch.
    return saved


def _nearest_recipe(settings: Settings) -> Any:
    facts = load_facts(settings.target)
    size = facts.layers * facts.hidden_size**2
    name = min(RECIPE_SIZES, key=lambda recipe: abs(math.log(RECIPE_SIZES[recipe] / size)))
    return OmegaConf.load(CONF / "recipe" / f"{name}.yaml")


def _explain(error: BaseException) -> str:
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    name = getattr(cause, "full_key", None)
    known = [name for name, _, _ in walk(Settings())]
    if name and name.startswith("data.template_kwargs."):
        return f"Write +{name}=VALUE, with the plus sign, to add a variable for the template."
    if name and not any(name == key or name.startswith(f"{key}[") for key in known):
        close = difflib.get_close_matches(name, known, n=1)
        return f"{name} is not a key. " + (f"Did you mean {close[0]}?" if close else "--help lists them.")
    if name:
        return f"{name}: {str(cause).splitlines()[0]}."
    text = str(error).split("Config search path")[0].strip()
    return f"""{text}\nSettings are written key=value; quote a value that holds spaces or signs: 'key="a, b"'."""
