"""What a result belongs to, and which results are compared."""

import json
import shutil

import numpy as np
import pytest
from evaluating import kept_ids, score
from harness import settings_from, train_here
from tiny import ROOT, make_target, write_jsonl

from dflash_ddp import api, report
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, digest
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.reporting.evaluations import paired_difference, read_results, results_of_export
from dflash_ddp.reporting.result_tables import comparison
from dflash_ddp.target.identity import version_of

QUICK = "train.steps=1", "evaluate.prompts=2", "evaluate.max_new_tokens=6", "evaluate.decoded=0"


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture
def target(tiny_target, tmp_path):
    return shutil.copytree(tiny_target, tmp_path / "target")


@pytest.fixture(scope="module")
def elsewhere(small, tmp_path_factory):
    """A run for another target of the same shape, whose folder has the same name."""
    folder = tmp_path_factory.mktemp("elsewhere")
    target = make_target(folder / "target0", initializer_range=0.3)
    return train_here(folder / "old", *small, "train.steps=1", f"target.name={target}")


@pytest.fixture(scope="module")
def sampled(unbroken, tmp_path_factory):
    """The run, with one result under sampling."""
    run = shutil.copytree(unbroken, tmp_path_factory.mktemp("sampled") / "run")
    score(run, "evaluate.temperature=1")
    return run


@pytest.fixture(scope="module")
def stop(unbroken, tmp_path_factory):
    """The second token of one of the target's greedy answers."""
    run = shutil.copytree(unbroken, tmp_path_factory.mktemp("greedy") / "run")
    score(run)
    return kept_ids(run)[0][0][1][1]


def set_stop_tokens(target, tokens):
    (target / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens}))


def test_another_runs_drafter_is_scored_on_this_runs_target_and_paired_with_its_drafter(run, elsewhere, capsys):
    own, theirs = score(run), score(run, f"drafter.path={elsewhere / 'drafter'}")
    assert theirs.target_fingerprint == own.target_fingerprint and len(kept_ids(run)) == 2
    ((name, difference),) = [(each["name"], each["difference"]) for each in theirs.versus]
    assert name == own.name and difference == pytest.approx(theirs.acceptance_length - own.acceptance_length)
    output = capsys.readouterr().out
    assert "is another model" in output and "Against run step 20" in output
    report.main(settings_from(f"output_dir={run}"))
    assert "<td>old step 1<td>run step 20<td>held_out" in (run / "report.html").read_text()


@pytest.mark.parametrize("change", ["target", "prompts", "seed", "length"])
def test_results_are_not_compared_where_anything_but_the_drafter_differs(change, sampled, elsewhere, tmp_path):
    keys = {
        "target": f"target.name={elsewhere.parent / 'target0'}",
        "prompts": f"evaluate.path={write_jsonl(tmp_path / 'held_out', [{'prompt': 'A'}, {'prompt': 'B'}])}",
        "seed": "seed=1",
        "length": "evaluate.max_new_tokens=5",
    }
    run = shutil.copytree(sampled, tmp_path / "run")
    assert score(run, "evaluate.temperature=1", f"drafter.path={elsewhere / 'drafter'}", keys[change]).versus == []
    table = comparison(read_results(RunDir(run)))
    assert [[bool(cell) for cell in row[-2:]] for row in table.rows] == [[True, False], [False, True]]
    assert ("Target" in table.header) == (change == "target")


def test_a_result_on_another_target_is_not_the_exports_and_one_on_a_copy_of_its_own_is(run, elsewhere, target):
    own = score(run, f"target.name={target}")
    other = score(run, f"target.name={elsewhere.parent / 'target0'}")
    assert other.drafter_checksum == own.drafter_checksum
    assert [each["name"] for each in results_of_export(RunDir(run))] == [own.name]
    assert api.train(api.load_settings(f"output_dir={run}")).evaluation == own


@pytest.mark.long
def test_a_copy_with_another_config_is_another_drafter(run, tmp_path):
    own, copy = score(run), shutil.copytree(run / "drafter", tmp_path / "copy")
    (copy / "config.json").write_text(
        json.dumps(json.loads((copy / "config.json").read_text()) | {"rms_norm_eps": 1.0})
    )
    assert [each["name"] for each in score(run, f"drafter.path={copy}").versus] == [own.name]
    assert [each["name"] for each in results_of_export(RunDir(run))] == [own.name]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("evaluation.json", "{}"),
        ("report.html", "<h1>Mine</h1>"),
        ("evaluation.previous.json", '{"format_version": 2}'),
        ("evaluations/mine.json", "[1]"),
    ],
)
def test_another_programs_file_is_not_replaced_by_a_result(name, text, unbroken, tmp_path):
    (tmp_path / "evaluations").mkdir()
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=name):
        score(tmp_path, f"drafter.path={unbroken / 'drafter'}")
    assert (tmp_path / name).read_text() == text


def test_a_new_export_is_evaluated_in_a_folder_that_has_another_drafters_result(small, unbroken, tmp_path):
    run = tmp_path / "tuned"
    old = score(run, f"drafter.path={unbroken / 'drafter'}")
    settings = api.load_settings(*small, *QUICK, f"output_dir={run}")
    new = api.train(settings).evaluation
    assert new.drafter_checksum == checksum(run / "drafter/model.safetensors") != old.drafter_checksum
    assert [each["name"] for each in new.versus] == [old.name]
    assert score(run, f"drafter.path={unbroken / 'drafter'}").drafter_checksum == old.drafter_checksum
    assert api.train(settings).evaluation == new
    assert json.loads((run / "evaluation.json").read_text())["name"] == new.name


def test_answers_serve_a_copy_of_the_target_until_its_stop_tokens_change(run, target):
    first = score(run)
    assert score(run, f"target.name={target}").inputs == first.inputs and first.cut_answers == 2
    stop = kept_ids(run)[0][0][1][1]
    set_stop_tokens(target, [2, stop])
    second = score(run, f"target.name={target}")
    assert len(kept_ids(run)) == 4 and second.rounds < first.rounds and second.cut_answers < 2


@pytest.mark.parametrize(("then", "now"), [(True, True), (False, True), (True, False)])
def test_released_answers_are_adopted_only_if_they_end_where_todays_stop_tokens_say(
    then, now, stop, run, target, capsys
):
    keys = f"target.name={target}"
    set_stop_tokens(target, [2, stop] if then else [2])
    (suite,) = score(run, keys).suites
    (file,) = run.glob("evaluations/answers/*")
    released = {"format_version": 1, "conversations": json.loads(file.read_text())["conversations"]}
    file.unlink()
    version = version_of(api.load_settings(f"output_dir={run}", keys).target)
    file.with_stem(digest([suite["questions"], version, None])).write_text(json.dumps(released))

    set_stop_tokens(target, [2, stop] if now else [2])
    capsys.readouterr()
    score(run, keys)
    output = capsys.readouterr().out
    assert ("Adopting the answers" in output) == (then == now)
    assert ("Answered 2/2" in output) == (then != now)


def test_a_released_result_is_the_exports_only_by_its_targets_name_and_is_never_shown_as_clean(run, elsewhere):
    old = json.loads((ROOT / "tests/fixtures/evaluation_2/evaluation.json").read_text())
    old["drafter_checksum"] = checksum(run / "drafter/model.safetensors")
    own = settings_from(f"output_dir={run}").target.name
    (run / "evaluations").mkdir()
    for name, target in [("own", own), ("other", shutil.copytree(elsewhere.parent / "target0", run / "target0"))]:
        (run / f"evaluations/{name}.json").write_text(json.dumps(old | {"target": str(target), "inputs": name}))
    (found,) = results_of_export(RunDir(run))
    assert (found["name"], found["trained_on"], found["looping_answers"]) == ("own", None, None)
    report.main(settings_from(f"output_dir={run}"))
    headline = (run / "report.html").read_text().partition("<h2>")[0]
    assert "may include prompts that the drafter was trained on" in headline
    new = score(run)
    assert [each["name"] for each in results_of_export(RunDir(run))] == [new.name] and new.versus == []


def test_with_equal_rounds_the_paired_interval_is_students_for_paired_samples():
    """Differences of 1 to 5 have a mean of 3 and a standard error of 0.7071, and t is 2.776 at 4 degrees."""
    theirs = [[tokens, 10] for tokens in (90, 20, 55, 31, 70)]
    ours = [[tokens + 10 * more, 10] for more, (tokens, _) in enumerate(theirs, 1)]
    assert paired_difference(ours, theirs)["interval"] == pytest.approx([1.037, 4.963], abs=1e-3)
    assert paired_difference(ours[:1], theirs[:1]) == {"difference": 1, "interval": None}


@pytest.mark.parametrize("conversations", [6, 60])
def test_the_paired_interval_holds_the_true_difference_nineteen_times_in_twenty(conversations):
    draw = np.random.default_rng(0)

    def simulate(*shape):
        """Both drafters need few rounds for an easy answer, and the first a little fewer."""
        tokens, hardness = draw.integers(60, 200, shape), draw.uniform(0.2, 0.6, shape)
        chances = hardness * draw.uniform(0.8, 1.0, shape), hardness
        return [np.stack([tokens, draw.binomial(tokens, chance)], -1) for chance in chances]

    truth = np.subtract(*(np.divide(*each.sum(0)) for each in simulate(500_000)))
    intervals = [paired_difference(*pair)["interval"] for pair in zip(*simulate(1000, conversations), strict=True)]
    assert 920 < sum(low < truth < high for low, high in intervals) < 975
