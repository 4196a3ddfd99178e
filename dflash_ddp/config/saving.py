"""Settings as they are written down: in config.yaml, for a tracker, and by --cfg."""

from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf
from yaml import YAMLError

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.overrides import escaped, without_credentials
from dflash_ddp.core.run_dir import RunDir


def shareable(settings: Settings) -> dict[str, Any]:
    """All sections, with no password or query left in a URL."""
    sections = asdict(settings)
    for name, key in (("features", "url"), ("regenerate", "url"), ("evaluate", "url"), ("evaluate", "baseline_url")):
        sections[name][key] = without_credentials(sections[name][key])
    return sections


def to_yaml(settings: Settings) -> str:
    return OmegaConf.to_yaml(escaped(shareable(settings)))


def read_config(run: RunDir) -> dict[str, Any]:
    """The sections of the run's config.yaml; empty where there is none."""
    if not run.config.is_file():
        return {}
    try:
        sections: Any = OmegaConf.to_container(OmegaConf.load(run.config))
        return dict(sections)
    except (OSError, ValueError, TypeError, YAMLError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(
            f"{run.config} does not hold a run's settings ({reason}); fix it or change output_dir."
        ) from error
