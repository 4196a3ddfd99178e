"""Settings as they are written down: in config.yaml, for a tracker, and by --cfg."""

from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf
from yaml import YAMLError

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.overrides import escaped, without_credentials
from dflash_ddp.core.ownership import are_saved_settings, has_held_a_run
from dflash_ddp.core.redaction import without_secrets
from dflash_ddp.core.run_dir import RunDir


def shareable(settings: Settings) -> dict[str, Any]:
    """All sections, with no password or query left in a URL, and no secret among vLLM's arguments."""
    sections = asdict(settings)
    for name, key in (("features", "url"), ("regenerate", "url"), ("evaluate", "url"), ("evaluate", "baseline_url")):
        sections[name][key] = without_credentials(sections[name][key])
    for name in ("features", "regenerate"):
        sections[name]["vllm_args"] = without_secrets(sections[name]["vllm_args"])
    return sections


def to_yaml(settings: Settings) -> str:
    return OmegaConf.to_yaml(escaped(shareable(settings)))


def read_config(run: RunDir) -> dict[str, Any]:
    """The sections of the run's config.yaml; empty where there is none. Outside a run, it is the user's own config."""
    if not (run.config.is_file() and has_held_a_run(run)):
        return {}
    try:
        sections: Any = OmegaConf.to_container(OmegaConf.load(run.config))
        if not are_saved_settings(sections):
            raise ValueError("a run saves every section, and no defaults list")
        return sections
    except (OSError, ValueError, TypeError, YAMLError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(
            f"{run.config} does not hold a run's settings ({reason}); fix it or change output_dir."
        ) from error
