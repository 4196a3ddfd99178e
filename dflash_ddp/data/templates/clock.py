"""Stopping the clock of a chat template that prints the date.

A newer transformers lets only plain data into a template, so a macro takes the place of its strftime_now.
"""

import json
import re
from datetime import datetime
from functools import lru_cache

DATE = "dflash_date"  # A variable that `Template.render` keeps for itself: an ISO date, or "" to print none.
_DIRECTIVE = re.compile(r"%[-_0^#]?[A-Za-z]")


@lru_cache(maxsize=16)
def with_stopped_clock(source: str, date: str) -> str:
    """The source of a template that renders the same text, but for the date."""
    if "strftime_now" not in source:
        return source
    text = _formatted(source, datetime.fromisoformat(date)) if date else ""
    # The line break after a block is dropped, so the template's own first line is treated as before.
    return "{% macro strftime_now(format) %}" + text + "{% endmacro %}\n" + source


def _formatted(source: str, date: datetime) -> str:
    """Jinja that fills in `format`. It knows the directives that occur in `source`."""
    directives = sorted(set(_DIRECTIVE.findall(source)))
    filters = "".join(f" | replace({json.dumps(each)}, {json.dumps(date.strftime(each))})" for each in directives)
    return "{% for part in format.split('%%') %}{{ part" + filters + " }}{{ '' if loop.last else '%' }}{% endfor %}"
