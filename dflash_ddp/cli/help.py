"""How the command line helps people find a key: --help, suggestions for an unknown name, and tab completion.

All three read the keys' declarations. This module does not import Hydra, so that they answer at once.
"""

import difflib
import os
import shlex
import sys
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from dflash_ddp.cli import CONF
from dflash_ddp.config import DEFAULTS, SECTIONS, Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.core.errors import UserError

_DECLARED = {name: declared.metadata for name, _, declared in walk(Settings())}
_WIDTH = 100  # Help is wrapped to this many columns.

# These are the names that the Hugging Face Trainer and other trainers have for our keys.
_NAMES_ELSEWHERE = {
    "output_dir": "output out_dir output_path save_dir save_path checkpoint_dir logging_dir",
    "target.name": (
        "target model model_name model_id model_path model_name_or_path base_model target_model target_path "
        "target_model_path verifier verifier_name_or_path"
    ),
    "target.gpus": "tp tp_size tensor_parallel_size",
    "data.path": (
        "data data_name data_dir data_files dataset datasets dataset_name dataset_path train_data train_data_path "
        "train_dataset train_file"
    ),
    "data.subset": "dataset_config dataset_config_name",
    "data.max_length": "max_len max_seq_len max_seq_length seq_len seq_length sequence_len cutoff_len",
    "data.workers": "num_workers num_proc dataloader_num_workers preprocessing_num_workers",
    "drafter.layers": "n_layers num_layers num_hidden_layers num_draft_layers",
    "drafter.block_size": "num_speculative_tokens num_draft_tokens",
    "drafter.init": "from_pretrained init_from pretrained",
    "train.epochs": "epoch n_epochs num_epochs max_epochs num_train_epochs",
    "train.steps": "max_steps num_steps total_steps max_iters train_steps num_train_steps",
    "train.rows_per_step": (
        "batch batch_size global_batch_size micro_batch_size train_batch_size per_device_train_batch_size "
        "accumulation_steps gradient_accumulation_steps"
    ),
    "train.anchors_per_row": "num_anchors max_anchors",
    "train.lr": "learning_rate max_lr peak_lr",
    "train.schedule": "scheduler scheduler_type lr_schedule lr_scheduler lr_scheduler_type",
    "train.warmup_share": "warmup warmup_ratio warmup_steps num_warmup_steps lr_warmup_steps",
    "train.max_grad_norm": "grad_clip clip_grad_norm gradient_clipping gradient_clip_val",
    "train.precision": "bf16 fp16 fp8 dtype torch_dtype mixed_precision",
    "train.optimizer": "optim",
    "validation.every": "eval_steps eval_interval eval_every",
    "monitor.trackers": "report_to wandb tensorboard logger",
    "checkpoint.every": "save_steps save_interval save_every",
    "checkpoint.keep": "save_total_limit",
}
_OUR_NAME_FOR = {theirs: ours for ours, names in _NAMES_ELSEWHERE.items() for theirs in names.split()}

_BASH_COMPLETION = """_dflash_ddp() {
  local line=${COMP_LINE:0:COMP_POINT}
  [[ $line == *' -m dflash_ddp.'*' '* ]] || return 0
  mapfile -t COMPREPLY < <(COMP_LINE=$line PYTHON -m dflash_ddp.train -sc query=bash)
  if [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]]; then COMPREPLY=("${COMPREPLY[@]#*=}"); fi
  if [[ ${COMPREPLY[0]-} == *= ]]; then compopt -o nospace; fi
}
complete -o default -F _dflash_ddp python python3 torchrun
"""


def help_text(usage: str | None, keys: Collection[str], common: Sequence[str]) -> str:
    """Return a command's help, with its `common` keys, or with all its `keys` if none is named as common.

    `keys` holds single keys and whole sections.
    """
    names = [name for name in DEFAULTS if name in keys or name.partition(".")[0] in keys]
    heading = "Keys that most runs need, with their defaults:" if common else "Keys, with their defaults:"
    lines = [(usage or "").rstrip(), "", heading]
    for name in common or names:
        if _DECLARED[name]["auto"]:
            lines.append(f"  {name}=<chosen by recipe=auto>")
        else:
            lines.append(f"  {name}={_as_typed(DEFAULTS[name])}")
        lines += textwrap.wrap(_description(name), _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
    lines.append("")
    if common:
        lines.append(f"To see all {len(names)} keys of this command, give --help all.")
    lines.append("Another recipe or a saved run may override these defaults.")
    lines.append("To see the values that a command would really run with, add --cfg job.")
    lines.append("Hydra's --config-dir, --config-name and --multirun work too.")
    return "\n".join(lines) + "\n"


def _description(name: str) -> str:
    meaning = _DECLARED[name]["meaning"]
    choices = _choices(name)
    return f"{meaning} One of {', '.join(choices)}." if choices else meaning


def _choices(name: str) -> list[str]:
    if name == "recipe":
        return sorted(path.stem for path in (CONF / "recipe").glob("*.yaml"))
    if isinstance(DEFAULTS[name], bool):
        return ["true", "false"]
    return list(_DECLARED[name]["among"] or ())


def _as_typed(value: Any) -> str:
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def not_a_key(name: str) -> str:
    """Return the message that refuses an unknown key."""
    misplaced = "A config group's file that sets other sections must begin with # @package _global_."
    inner = name.partition(".")[2]
    if inner in SECTIONS:
        return f"{name} is not a key. {misplaced}"
    if inner in DEFAULTS:
        return f"{name} is not a key. Did you mean {inner}? {misplaced}"
    return f"{name} is not a key. {suggestion(name)}"


def suggestion(name: str) -> str:
    """Return the sentences that point from an unknown name to the key that was probably meant.

    They include that key's description, since our key may have another unit than the name that people know.
    """
    meant = _probably_meant(name.lower().replace("-", "_"))
    if not meant:
        return "To see the keys, give --help all."
    if len(meant) > 1:
        return f"Did you mean {' or '.join(meant)}?"
    return f"Did you mean {meant[0]}? {_description(meant[0])}"


def _probably_meant(name: str) -> list[str]:
    last_part = name.rpartition(".")[2]
    for spelling in (name.replace(".", "_"), last_part):
        if spelling in _OUR_NAME_FOR:
            return [_OUR_NAME_FOR[spelling]]
    # A slip in the section's name is closer to one key than to the others with the same last part.
    if nearly_equal := difflib.get_close_matches(name, DEFAULTS, n=1, cutoff=0.9):
        return nearly_equal
    in_other_sections = [each for each in DEFAULTS if each.rpartition(".")[2] == last_part]
    return in_other_sections or difflib.get_close_matches(name, DEFAULTS, n=1)


def completion(arguments: Collection[str]) -> str:
    """Answer Hydra's -sc flag: return the bash script that installs completion, or the words that it asks for.

    Hydra's own completion cannot serve here. It works only for scripts, not after `python -m` or under torchrun, and
    it offers only the keys in Hydra's config, which holds nothing but what the user has given.
    """
    if "install=bash" in arguments:
        return _BASH_COMPLETION.replace("PYTHON", shlex.quote(sys.executable))
    if "query=bash" not in arguments:
        raise UserError('Completion works only in bash: eval "$(python -m dflash_ddp.train -sc install=bash)"')
    typed = os.environ.get("COMP_LINE", "").rpartition(" ")[2]
    if "=" in typed:
        words = [f"{name}={choice}" for name in DEFAULTS for choice in _choices(name)]
    else:
        words = [f"{name}=" for name in DEFAULTS]
    return "".join(f"{word}\n" for word in words if word.startswith(typed))
