"""Hydra's part: flags, config files, groups and sweeps become the layer of all that the user gave.

hydra.main would read sys.argv, keep global state and exit the process, so its loader is used directly.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import hydra.version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, OmegaConfBaseException
from yaml import YAMLError

from dflash_ddp.cli.arguments import Flags, refusal
from dflash_ddp.cli.layers import DEFAULTS, Layer, not_a_key
from dflash_ddp.cli.quoting import protect
from dflash_ddp.core.errors import UserError

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
NO_RECIPE = ""  # what ~recipe asks for


@dataclass(frozen=True)
class Given:
    """What the user gave for one run."""

    layer: Layer
    recipe: str | None
    swept: tuple[str, ...]  # the overrides that set it apart from the other runs of a sweep
    hydra: DictConfig

    @property
    def notes(self) -> list[str]:
        placed = OmegaConf.to_container(self.hydra.hydra.run)["dir"]  # type: ignore[index,call-overload]
        as_it_comes = placed == "." or placed.startswith("outputs/${now:")
        return [] if as_it_comes else ["hydra.run.dir has no effect here: a run's files go to output_dir."]

    @contextmanager
    def resolving(self) -> Iterator[None]:
        """Inside this, ${hydra:...} has this run's values. A calling program may have Hydra settings of its own."""
        current = HydraConfig.instance()
        theirs = current.cfg
        current.set_config(self.hydra)
        try:
            yield
        finally:
            current.cfg = theirs


class _Files:
    """Ours, behind the user's folders: else a config.yaml or a recipe of theirs would lose to ours of that name."""

    def __init__(self, *folders: Path) -> None:
        if hydra.version.getbase() is None:
            hydra.version.setbase("1.3")
        setup_globals()
        search_path = create_config_search_path(str(CONF))
        for folder in folders:
            if not folder.is_dir():
                raise UserError(f"The config folder {folder} does not exist, seen from {Path.cwd()}.")
            search_path.prepend("command-line", f"file://{folder.resolve()}", SearchPathQuery(provider="main"))
        self.loader = ConfigLoaderImpl(search_path)
        self.read = cache(self._read)  # Hydra takes a tenth of a second for each.

    def _read(self, name: str | None, *overrides: str) -> DictConfig:
        with _explained():
            return self.loader.load_configuration(name, list(overrides), RunMode.MULTIRUN)


_only_our_files = cache(_Files)


class Composer:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.flags = flags = Flags().parse_intermixed_args(arguments)
        folders = [Path(each).expanduser() for each in (flags.config_path, flags.config_dir) if each]
        of_hydra = [each for each in flags.overrides if re.match(r"[+~]*hydra[./]", each)]
        self._files = _Files(*folders) if folders or of_hydra else _only_our_files()
        self._loader, self._name = self._files.loader, flags.config_name
        self._parser = OverridesParser.create(self._loader)
        # Hydra's own settings, such as a sweep, may stand in any file that the command chooses.
        groups = [each for each in flags.overrides if _chooses_file(each) and each not in of_hydra]
        self._own = self._files.read(self._name, *of_hydra, *groups).hydra

    def runs(self) -> list[Given]:
        """One, or with --multirun every combination of the swept values."""
        with _explained():
            choices = self._choices()
            swept = [len(each) > 1 for each in choices]
            return [
                self._given(chosen, tuple(each for each, varies in zip(chosen, swept, strict=True) if varies))
                for chosen in product(*choices)
            ]

    def recipe(self, name: str) -> Layer:
        if name == NO_RECIPE:
            return Layer("no recipe", {"recipe": "none"})
        # With no primary config, which may choose another recipe or set keys.
        config = self._files.read(None, f"hydra.searchpath={list(self._own.searchpath)}", f"+recipe={name}")
        sections = _sections(config)
        derived = bool(sections.pop("_derived_", False))
        layer = Layer.of_sections(f"recipe {name}", sections)
        return Layer(layer.origin, {**layer.values, "recipe": name}, derived)

    def describe_hydra(self) -> None:
        """Answer the flags that ask about Hydra itself."""
        flags, tool = self.flags, Hydra("dflash_ddp", self._loader)
        with _explained():
            without_secrets = [each[0] for each in self._choices() if not re.search("url=|vllm_args", each[0])]
            overrides = self._for_hydra(without_secrets)
            if flags.version:
                print(f"Hydra {hydra.__version__}")
            elif flags.hydra_help:
                tool.hydra_help(self._name, get_args_parser(), flags)
            elif flags.info:
                tool.show_info(flags.info, self._name, overrides)
            else:
                tool.show_cfg(self._name, overrides, "hydra", flags.package, flags.resolve)

    def _choices(self) -> list[list[str]]:
        """For each override, the forms that it takes in the runs."""
        own = self._own
        sweeping, arguments = self.flags.multirun or own.mode == RunMode.MULTIRUN, self.flags.overrides
        if sweeping:
            if (own.runtime.choices["hydra/launcher"], own.runtime.choices["hydra/sweeper"]) != ("basic", "basic"):
                raise UserError("--multirun makes its runs one after another: it takes no launcher or sweeper plugin.")
            if not OmegaConf.to_container(own.sweep)["dir"].startswith("multirun/"):  # type: ignore[index,call-overload]
                raise UserError(
                    "hydra.sweep.dir does not place the runs; set output_dir, which gets a folder for each."
                )
            typed = {each.partition("=")[0] for each in arguments}
            listed = [f"{name}={values}" for name, values in (own.sweeper.params or {}).items() if name not in typed]
            arguments = [*listed, *arguments]
        parsed = self._parser.parse_overrides([protect(each, sweeping) for each in arguments])
        self._loader.validate_sweep_overrides_legal(parsed, RunMode.MULTIRUN if sweeping else RunMode.RUN, True)
        return [
            [f"{each.get_key_element()}={value}" for value in each.sweep_string_iterator()]
            if each.is_sweep_override()
            else [str(each.input_line)]
            for each in parsed
        ]

    def _given(self, overrides: Sequence[str], swept: tuple[str, ...]) -> Given:
        config = self._loader.load_configuration(self._name, self._for_hydra(overrides), RunMode.RUN)
        if listed := config.hydra.runtime.choices.get("recipe"):  # A defaults list chose it. It is not the user's own.
            config = self._loader.load_configuration(self._name, [*self._for_hydra(overrides), "~recipe"], RunMode.RUN)
        values = dict(Layer.of_sections("the command line or your config files", _sections(config)).values)
        recipe = values.pop("recipe", listed)
        for each in self._parser.parse_overrides(list(overrides)):
            if each.key_or_group == "recipe":
                recipe = NO_RECIPE if each.is_delete() else str(each.value())
            elif each.is_delete() and each.key_or_group in DEFAULTS:
                values[each.key_or_group] = DEFAULTS[each.key_or_group]
        return Given(Layer("the user", values), recipe, swept, config)

    def _for_hydra(self, overrides: Sequence[str]) -> list[str]:
        """Hydra's config has no key but those given, so each value is forced in. `_given` takes what is left out."""
        kept = []
        for each in self._parser.parse_overrides(list(overrides)):
            name, line = each.key_or_group, str(each.input_line)
            if name == "recipe" or (each.is_delete() and name in DEFAULTS):
                continue
            as_it_is = _chooses_file(line) or each.is_delete() or each.is_hydra_override()
            kept.append(line if as_it_is else f"++{line.lstrip('+')}")
        return kept


def _chooses_file(override: str) -> bool:
    """Whether it can only be meant to pick from a group, other than the recipes."""
    name, equals, value = override.lstrip("+~").partition("=")
    return bool(equals) and name not in DEFAULTS and "." not in name and not value.startswith("{")


def _sections(config: DictConfig) -> dict[str, Any]:
    sections: Any = OmegaConf.to_container(config)
    return {name: value for name, value in sections.items() if name != "hydra"}


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise refusal(str(error)) from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        if isinstance(cause := error.__cause__, ConfigAttributeError) and cause.full_key not in DEFAULTS:
            raise UserError(not_a_key(str(cause.full_key))) from None
        text = re.split(r"Config search path|See https://", f"{error}\n{error.__cause__ or ''}")[0].strip()
        raise refusal(
            f"""{text}\nSettings are written key=value; quote one that holds signs: 'key="a, b"'."""
        ) from None
