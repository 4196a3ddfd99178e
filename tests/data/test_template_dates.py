"""Templates that print the date, against transformers with its own clock set."""

from datetime import datetime
from unittest import mock

import pytest
from real_templates import TEMPLATES
from tiny import TEMPLATE, make_tokenizer

from dflash_ddp.data.templates.chat_template import DATE, Template

THEN, ASK = datetime(2021, 3, 4, 15, 6, 7), [{"role": "user", "content": "Day?"}]
DATED = {name: source for name, source in TEMPLATES.items() if "strftime_now" in source} | {
    "many directives": "\n{{ strftime_now('%A %-d %B %y, %H:%M, 100%% %%d') }}" + TEMPLATE,
    "in a macro": "  {% macro day(form) %}{{ strftime_now(form) + '!' }}{% endmacro %}{{ day('%j') }}" + TEMPLATE,
}


@pytest.mark.parametrize("name", DATED)
def test_a_given_date_is_printed_as_on_that_day_and_an_empty_one_not_at_all(name):
    tokenizer = make_tokenizer(DATED[name])
    tokenizer.bos_token = "<|endoftext|>"
    blank = mock.Mock(strftime=lambda _: "")
    for date, now in ((THEN.isoformat(), THEN), ("", blank)):
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = now
            expected = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)
        assert Template(tokenizer, {DATE: date}).render(ASK, prompt=True) == expected
