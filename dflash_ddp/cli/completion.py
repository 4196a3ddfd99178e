"""Tab completion in bash. Hydra's own works only for scripts, and not after `python -m` or under torchrun."""

import os
import shlex
import sys

from dflash_ddp.cli.compose import CONF
from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.core.errors import UserError

_SCRIPT = """_dflash_ddp() {
  local line=${COMP_LINE:0:COMP_POINT}
  [[ $line == *' -m dflash_ddp.'*' '* ]] || return 0
  mapfile -t COMPREPLY < <(COMP_LINE=$line PYTHON -m dflash_ddp.train -sc query=bash)
  if [[ ${line##* } == *=* && $COMP_WORDBREAKS == *=* ]]; then COMPREPLY=("${COMPREPLY[@]#*=}"); fi
  if [[ ${COMPREPLY[0]-} == *= ]]; then compopt -o nospace; fi
}
complete -o default -F _dflash_ddp python python3 torchrun
"""


def answer(arguments: list[str]) -> str:
    if "install=bash" in arguments:
        return _SCRIPT.replace("PYTHON", shlex.quote(sys.executable))
    if "query=bash" not in arguments:
        raise UserError('Completion is for bash: eval "$(python -m dflash_ddp.train -sc install=bash)"')
    word = os.environ.get("COMP_LINE", "").rpartition(" ")[2]
    values = {name: _values(name, value, declared.metadata["among"]) for name, value, declared in walk(Settings())}
    words = [f"{name}={value}" for name in values for value in (values[name] if "=" in word else [""])]
    return "".join(f"{each}\n" for each in words if each.startswith(word))


def _values(name: str, default: object, among: tuple[str, ...] | None) -> list[str]:
    if name == "recipe":
        return sorted(path.stem for path in (CONF / "recipe").glob("*.yaml"))
    return ["true", "false"] if isinstance(default, bool) else list(among or ())
