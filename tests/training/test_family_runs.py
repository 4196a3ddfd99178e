import pytest
from families import FAMILIES
from family_runs import assert_trained_and_decoded, keys
from harness import train_here


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_decodes_to_the_plain_text(family, tiny_chats, tmp_path, capsys):
    train_here(tmp_path, *keys(family, tiny_chats))
    assert_trained_and_decoded(tmp_path, capsys.readouterr().out)
