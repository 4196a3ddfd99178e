"""What lies behind the commands and the Python API: from arguments to settings, and from errors to exit codes."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has our Hydra config files inside the package, and a checkout has them beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
