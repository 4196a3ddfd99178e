"""Hydra's part of the settings: it composes the user's arguments, config files and sweeps, and reads the recipes.

Hydra's config holds only what the user gave, so that it can be laid over a recipe or a saved run. Runs do not go
through `hydra.main`, which reads sys.argv, keeps global state and exits the process. They use the `ConfigLoader` that
`initialize_config_dir` makes.
"""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, OmegaConfBaseException
from yaml import YAMLError

from dflash_ddp.cli import CONF
from dflash_ddp.cli.arguments import parse_flags, refusal
from dflash_ddp.cli.help import not_a_key
from dflash_ddp.cli.layers import Layer
from dflash_ddp.cli.quoting import quote_text_values
from dflash_ddp.config import DEFAULTS
from dflash_ddp.core.errors import UserError

NO_RECIPE = ""  # The override ~recipe asks for this.


@dataclass(frozen=True)
class Given:
    """What the user gave for one run."""

    layer: Layer
    recipe: str | None
    swept: tuple[str, ...]  # These overrides set the run apart from the other runs of a sweep.
    config: DictConfig  # This is all that Hydra composed, with Hydra's own settings.

    def notes(self) -> list[str]:
        """Return what start-up should say about Hydra's own settings."""
        folder = _unresolved(self.config.hydra.run)["dir"]
        if folder == "." or folder.startswith("outputs/${now:"):
            return []
        return ["hydra.run.dir has no effect here: a run's files go to output_dir."]

    @contextmanager
    def resolving(self) -> Iterator[None]:
        """Give ${hydra:...} this run's values, and afterwards restore those of a calling program that uses Hydra."""
        current = HydraConfig.instance()
        before = current.cfg
        current.set_config(self.config)
        try:
            yield
        finally:
            current.cfg = before


class Composer:
    """Composes one command line."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.flags = parse_flags(arguments)
        overrides = self.flags.overrides
        folders = [Path(each).expanduser() for each in (self.flags.config_path, self.flags.config_dir) if each]
        hydra_overrides = [each for each in overrides if re.match(r"[+~]*hydra[./]", each)]
        # The user's files may change between two calls, so only our own are cached for the whole process.
        self._files = _ConfigFiles(folders) if folders or hydra_overrides else _our_files()
        self._parser = OverridesParser.create(self._files.loader)
        # Hydra's own settings, such as a sweep, may stand in any file that the command line chooses.
        groups = [each for each in overrides if _chooses_file(each) and each not in hydra_overrides]
        self._hydra = self._files.read(self.flags.config_name, *hydra_overrides, *groups).hydra

    def runs(self) -> list[Given]:
        """Return what was given for the one run, or for each combination of a sweep's values."""
        with _user_errors():
            alternatives = self._alternatives()
            runs = []
            for chosen in product(*alternatives):
                swept = [each for each, forms in zip(chosen, alternatives, strict=True) if len(forms) > 1]
                runs.append(self._compose(list(chosen), tuple(swept)))
            return runs

    def recipe(self, name: str) -> Layer:
        if name == NO_RECIPE:
            return Layer("no recipe", {"recipe": "none"})
        # The primary config is left out, since it may choose another recipe or set keys of its own.
        config = self._files.read(None, f"hydra.searchpath={list(self._hydra.searchpath)}", f"+recipe={name}")
        sections = _sections(config)
        derived = bool(sections.pop("_derived_", False))
        layer = Layer.of_sections(f"recipe {name}", sections)
        return Layer(layer.origin, {**layer.values, "recipe": name}, derived)

    def describe_hydra(self) -> None:
        """Have `hydra.main` answer the flags that ask about Hydra itself, such as --info."""
        if self.flags.version:
            print(f"Hydra {hydra.__version__}")
            return
        with _user_errors():
            # Hydra prints the overrides, so those that may hold a secret are left out.
            first_run = [forms[0] for forms in self._alternatives() if not re.search("url=|vllm_args", forms[0])]
            arguments = [*self._for_hydra(first_run), *self._question_for_hydra()]
            with _fresh_hydra(self._files.folders), _as_sys_argv(arguments):
                hydra.main(str(CONF), self.flags.config_name, version_base="1.3")(lambda _: None)()

    def _question_for_hydra(self) -> list[str]:
        if self.flags.hydra_help:
            return ["--hydra-help"]
        if self.flags.info:
            return ["--info", self.flags.info]
        question = ["--cfg", "hydra"]
        if self.flags.package:
            question += ["--package", self.flags.package]
        if self.flags.resolve:
            question.append("--resolve")
        return question

    def _alternatives(self) -> list[list[str]]:
        """Return, for each override, the forms that it takes in the runs. Only a swept override has several."""
        sweeping = self.flags.multirun or self._hydra.mode == RunMode.MULTIRUN
        overrides = self.flags.overrides
        if sweeping:
            self._check_sweep()
            overrides = [*self._swept_in_files(), *overrides]
        parsed = self._parser.parse_overrides([quote_text_values(each, sweeping) for each in overrides])
        return [_forms_of(override, sweeping) for override in parsed]

    def _check_sweep(self) -> None:
        plugins = self._hydra.runtime.choices
        if plugins["hydra/launcher"] != "basic" or plugins["hydra/sweeper"] != "basic":
            raise UserError("--multirun makes its runs one after another: it takes no launcher or sweeper plugin.")
        if not _unresolved(self._hydra.sweep)["dir"].startswith("multirun/"):
            raise UserError("hydra.sweep.dir does not place the runs; set output_dir, which gets a folder for each.")

    def _swept_in_files(self) -> list[str]:
        """Return the overrides in hydra.sweeper.params, except those for keys that the command line also sets."""
        typed = {each.partition("=")[0] for each in self.flags.overrides}
        params = self._hydra.sweeper.params or {}
        return [f"{name}={values}" for name, values in params.items() if name not in typed]

    def _compose(self, overrides: list[str], swept: tuple[str, ...]) -> Given:
        loader = self._files.loader
        for_hydra = self._for_hydra(overrides)
        config = loader.load_configuration(self.flags.config_name, for_hydra, RunMode.RUN)
        listed_recipe = config.hydra.runtime.choices.get("recipe")
        if listed_recipe:
            # A defaults list chose a recipe. Its values belong in the recipe's layer, and not in the user's.
            config = loader.load_configuration(self.flags.config_name, [*for_hydra, "~recipe"], RunMode.RUN)
        values = dict(Layer.of_sections("the command line or your config files", _sections(config)).values)
        recipe = values.pop("recipe", listed_recipe)
        for override in self._parser.parse_overrides(overrides):
            name = override.key_or_group
            if name == "recipe":
                recipe = NO_RECIPE if override.is_delete() else str(override.value())
            elif override.is_delete() and name in DEFAULTS:
                values[name] = DEFAULTS[name]
        return Given(Layer("the user", values), recipe, swept, config)

    def _for_hydra(self, overrides: list[str]) -> list[str]:
        """Return the overrides that Hydra applies. `_compose` applies the recipe's name and each ~key itself.

        Hydra's config has no keys but those that were given, so each value is forced in with ++.
        """
        kept = []
        for override in self._parser.parse_overrides(overrides):
            name = override.key_or_group
            line = str(override.input_line)
            if name == "recipe" or (override.is_delete() and name in DEFAULTS):
                continue
            if _chooses_file(line) or override.is_delete() or override.is_hydra_override():
                kept.append(line)
            else:
                kept.append(f"++{line.lstrip('+')}")
        return kept


def _forms_of(override: Override, sweeping: bool) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    name = override.get_key_element()
    if not sweeping:
        raise UserError(
            f"{name} was given several values. Add --multirun for a run with each of them, write a list as "
            f"""'{name}=[a,b]', or write text as '{name}="a,b"'."""
        )
    return [f"{name}={value}" for value in override.sweep_string_iterator()]


def _chooses_file(override: str) -> bool:
    """Return whether an override can only be meant to choose a file from a config group, other than a recipe."""
    name, equals, value = override.lstrip("+~").partition("=")
    return bool(equals) and name not in DEFAULTS and "." not in name and not value.startswith("{")


def _unresolved(config: DictConfig) -> Any:
    """Return a config as plain dicts and lists, with its interpolations left as text."""
    return OmegaConf.to_container(config)


def _sections(config: DictConfig) -> dict[str, Any]:
    return {name: value for name, value in _unresolved(config).items() if name != "hydra"}


class _ConfigFiles:
    """Reads config files from the user's folders and from ours."""

    def __init__(self, folders: Sequence[Path]) -> None:
        for folder in folders:
            if not folder.is_dir():
                raise UserError(f"The config folder {folder} does not exist, seen from {Path.cwd()}.")
        self.folders = folders
        with _fresh_hydra(folders):
            hydra.initialize_config_dir(str(CONF), job_name="dflash_ddp", version_base="1.3")
            self.loader = GlobalHydra.instance().config_loader()
        self.read = cache(self._read)  # Hydra takes a tenth of a second for each read.

    def _read(self, name: str | None, *overrides: str) -> DictConfig:
        with _user_errors():
            return self.loader.load_configuration(name, list(overrides), RunMode.MULTIRUN)


@cache
def _our_files() -> _ConfigFiles:
    return _ConfigFiles(())


class _UserFoldersFirst(SearchPathPlugin):
    """Has Hydra search the user's folders before ours, so that a file of theirs overrides ours of the same name.

    Hydra cannot unregister a plugin, so this one has no folders outside `_fresh_hydra`.
    """

    folders: Sequence[Path] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.folders:
            search_path.prepend("command-line", f"file://{folder.resolve()}", SearchPathQuery(provider="main"))


@contextmanager
def _fresh_hydra(folders: Sequence[Path]) -> Iterator[None]:
    """Let Hydra be initialized anew, and afterwards restore its global state, which a calling program may be using."""
    instance = GlobalHydra.instance().hydra
    version_base = VersionBase.instance().version_base
    job_name = JobRuntime().get("name")
    GlobalHydra.instance().clear()
    Plugins.instance().register(_UserFoldersFirst)
    _UserFoldersFirst.folders = folders
    try:
        yield
    finally:
        _UserFoldersFirst.folders = ()
        GlobalHydra.instance().hydra = instance
        VersionBase.instance().version_base = version_base
        JobRuntime().set("name", job_name)


@contextmanager
def _as_sys_argv(arguments: list[str]) -> Iterator[None]:
    before = sys.argv
    sys.argv = ["dflash_ddp", *arguments]
    try:
        yield
    finally:
        sys.argv = before


@contextmanager
def _user_errors() -> Iterator[None]:
    """Turn the errors of Hydra, OmegaConf and YAML into messages for the user that repeat no credentials."""
    try:
        yield
    except UserError as error:
        raise refusal(str(error)) from None
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        cause = error.__cause__
        if isinstance(cause, ConfigAttributeError) and cause.full_key not in DEFAULTS:
            raise UserError(not_a_key(str(cause.full_key))) from None
        reason = re.split(r"Config search path|See https://", f"{error}\n{cause or ''}")[0].strip()
        advice = """Settings are written key=value. Quote a value that holds special characters: 'key="a, b"'."""
        raise refusal(f"{reason}\n{advice}") from None
