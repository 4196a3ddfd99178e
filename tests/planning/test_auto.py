"""recipe=auto: what it chooses, and that the choices stay with the run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from harness import assert_same_run, crash_after, settings_from, train_here
from omegaconf import OmegaConf
from tiny import ROOT
from transformers import LlamaConfig, MistralConfig, Qwen3Config, Qwen3MoeConfig

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.drafter.optimizer import peak_rate
from dflash_ddp.planning import auto
from dflash_ddp.planning.auto import auto_values
from dflash_ddp.planning.memory import check_precision
from dflash_ddp.planning.sizes import planned_spec, total_steps
from dflash_ddp.target.self_check import accept_fp8

H100 = Gpu((9, 0), 79 * 2**30)
A100 = Gpu((8, 0), 79 * 2**30)
RTX_4090 = Gpu((8, 9), 23 * 2**30)
QWEN3_8B = dict(hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, vocab_size=151936)
SMOLLM2 = dict(hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9, vocab_size=49152)


def train_keys(values):
    return TrainSettings(**{name[6:]: value for name, value in values.items() if name.startswith("train.")})


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chosen(*overrides, gpu=H100, config=None):
    """All settings by dotted key, after auto's choices. This skips the command line, which takes far longer."""
    stated = {name: yaml.safe_load(value) for name, value in (override.split("=") for override in overrides)}
    settings = Settings().with_values(stated)
    settings = settings.with_values(auto.auto_values(settings, stated, config or Qwen3Config(**QWEN3_8B), gpu))
    return {name: value for name, value, _ in walk(settings)}


@pytest.fixture
def loaded(monkeypatch):
    """Does what `chosen` does, but through the command line."""

    def values(*overrides, gpu=H100, config=None):
        monkeypatch.setattr("dflash_ddp.core.devices.first_gpu", lambda: gpu)
        (config or Qwen3Config(**QWEN3_8B)).save_pretrained("model")
        return {name: value for name, value, _ in walk(settings_from("recipe=auto", "target.name=model", *overrides))}

    return values


@pytest.mark.parametrize("capability", [(9, 0), (9, 4)], ids=["MI200", "MI300"])
def test_an_amd_gpu_gets_bf16_and_is_refused_fp8(loaded, capability, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(Gpu, "of", lambda _: Gpu(capability, 128 * 2**30))
    got = loaded(gpu=Gpu.of("cuda"))
    assert (got["target.precision"], got["train.precision"]) == ("bf16", "bf16")
    for key in ("target.precision", "train.precision"):
        settings = settings_from("recipe=auto", "target.name=model", f"{key}=fp8")
        with pytest.raises(UserError, match=f"{key}=fp8 .* no FP8 .* Set {key}=bf16"):
            check_precision(settings, planned_spec(settings), torch.device("cuda"))


@pytest.mark.parametrize(
    ("gpu", "overrides", "expected"),
    [
        (H100, [], ("fp8", "fp8", 2, 2048)),
        (A100, [], ("bf16", "bf16", 2, 2048)),
        (RTX_4090, [], ("fp8", "fp8", 1, 128)),
        (None, [], ("bf16", "bf16", 1, 256)),
        (H100, ["target.gpus=2"], ("bf16", "fp8", 2, 2048)),
        (H100, ["target.precision=bf16", "drafter.block_size=16"], ("bf16", "fp8", 2, 1024)),
        (H100, ["data.max_length=32768"], ("fp8", "fp8", 1, 2048)),
    ],
)
def test_precision_replay_and_anchors_follow_the_gpu_and_the_users_keys(gpu, overrides, expected):
    got = chosen(*overrides, gpu=gpu)
    assert (
        got["target.precision"],
        got["train.precision"],
        got["train.replay"],
        got["train.anchors_per_row"],
    ) == expected


def test_the_command_line_gives_these_choices_and_ignores_the_gpu_for_device_cpu(loaded):
    assert loaded() == chosen("target.name=model") | {"output_dir": "runs/model"}
    on_cpu = loaded("device=cpu")
    keys = "target.precision", "train.precision", "train.replay", "train.anchors_per_row"
    assert [on_cpu[key] for key in keys] == ["bf16", "bf16", 1, 256]


def test_fp8_is_left_off_where_the_target_does_not_allow_it():
    slow = chosen(config=MistralConfig())
    odd = chosen(config=Qwen3Config(**QWEN3_8B | {"vocab_size": 151937}))
    assert (slow["target.precision"], slow["train.precision"]) == ("bf16", "fp8")
    assert (odd["target.precision"], odd["train.precision"]) == ("bf16", "bf16")


@pytest.mark.parametrize(
    ("overrides", "circumstances", "precision"),
    [
        ([], {}, "fp8"),
        ([], {"gpu": A100}, "bf16"),
        ([], {"config": MistralConfig()}, "bf16"),
        ([], {"config": Qwen3MoeConfig()}, "bf16"),
        (["target.precision=bf16"], {}, "bf16"),
        (["regenerate.precision=bf16"], {}, "bf16"),
        (["regenerate.url=http://127.0.0.1:1"], {}, "bf16"),
        ([f"regenerate.out={ROOT}/tests/fixtures/answers_v1/answers.jsonl"], {}, "bf16"),
        ([f"regenerate.out={ROOT}/tests/fixtures/answers_v3/answers.jsonl"], {}, "fp8"),
    ],
)
def test_a_dense_target_in_fp8_answers_in_fp8_unless_its_file_began_otherwise(overrides, circumstances, precision):
    assert chosen(*overrides, **circumstances)["regenerate.precision"] == precision


def test_the_rate_falls_with_the_width_and_the_depth_and_rises_with_the_batch():
    small = LlamaConfig(**SMOLLM2)
    assert chosen("train.rows_per_step=1", config=small)["train.lr"] == 6.6e-3
    assert chosen("train.rows_per_step=4", config=small)["train.lr"] == 1.3e-2
    assert chosen("train.rows_per_step=1", "drafter.layers=2", config=small)["train.lr"] == 1e-2
    assert chosen()["train.lr"] == 3.7e-3
    assert chosen("train.rows_per_step=1", "drafter.layers=20", config=small)["train.lr"] == 3.3e-3


@pytest.mark.parametrize(("overrides", "peak"), [([], 3.7e-3 / 4), (["train.lr=0.0001"], 1e-4)])
def test_its_own_rate_falls_with_the_runs_length_and_a_given_one_does_not(overrides, peak):
    assert peak_rate(train_keys(chosen(*overrides)), 64_000) == pytest.approx(peak)


@pytest.mark.parametrize(
    ("overrides", "lag"), [([], 1), (["train.rows_per_step=1"], 15), (["train.rows_per_step=1", "train.replay=3"], 7)]
)
def test_replay_lags_as_far_as_its_share_of_the_memory_allows(overrides, lag):
    """A row takes 0.69 GiB, so 17 fit. The rows of this step and a spare one are among them."""
    assert chosen(*overrides)["train.replay_lag"] == lag


def test_the_drafter_has_as_many_kv_heads_as_the_target_unless_its_heads_are_others():
    def kv_heads(*overrides, **config):
        target = LlamaConfig(hidden_size=2048, num_hidden_layers=24, **config)
        return chosen(*overrides, config=target)["drafter.kv_heads"]

    assert (kv_heads(), kv_heads("drafter.kv_heads=4")) == (32, 4)
    assert kv_heads("drafter.heads=16") is kv_heads(num_key_value_heads=8) is kv_heads(head_dim=96) is None


def test_the_feature_loss_and_the_long_decay_come_only_with_the_choices_that_they_were_tried_with():
    assert (chosen()["train.feature_loss"], chosen()["train.decay_share"]) == (5, 0.6)
    assert chosen("train.loss=kl")["train.feature_loss"] == chosen("drafter.kind=dspark")["train.feature_loss"] == 0
    assert chosen("train.schedule=wsd")["train.decay_share"] == 0.2


def test_the_split_changes_only_the_step_and_the_rate_and_the_corpus_does_not_follow_the_gpu(loaded, monkeypatch):
    alone = loaded()
    on_cpu = loaded(gpu=None)
    monkeypatch.setenv("WORLD_SIZE", "64")
    assert loaded() == alone | {"train.rows_per_step": 24, "train.lr": 7.4e-3}
    assert loaded("topology.drafters=4") == alone | {
        "topology.drafters": 4,
        "train.rows_per_step": 8,
        "train.lr": 4.3e-3,
    }
    assert loaded("train.rows_per_step=6") == alone | {"train.fit_to_data": ["train.replay_lag"]}
    assert all(on_cpu[name] == value for name, value in alone.items() if name.startswith("data."))


def test_one_length_given_brings_the_other_with_it():
    assert chosen("data.max_length=16000")["data.row_tokens"] == 16000
    assert chosen("data.max_length=20000")["data.row_tokens"] == 8192
    assert chosen("data.row_tokens=1000")["data.max_length"] == 1000


@pytest.mark.parametrize("layers", [2, 3, 6, 30, 64, 126])
def test_its_taps_are_ones_that_engines_can_serve(layers):
    taps = auto.deep_taps(layers)
    assert taps == sorted(set(taps)) and (taps[0], taps[-1]) == (0, layers - 2) and len(taps) <= 10


def test_dspark_keeps_its_own_loss(loaded):
    assert loaded("drafter.kind=dspark")["train.loss"] == "dspark"
    with pytest.raises(UserError, match=r"set train\.loss=dspark"):
        loaded("drafter.kind=dspark", "train.loss=topk_kl")


def test_small_data_is_repeated_for_at_most_six_passes_unless_the_epochs_are_given(loaded):
    free = train_keys(chosen())
    one_epoch = train_keys(loaded("train.epochs=1"))
    for rows, steps in [(60, 60), (2400, 2400), (3000, 2000), (60_000, 20_000)]:
        assert total_steps(free, rows) == steps
        assert total_steps(one_epoch, rows) == rows // 3


def test_a_users_recipe_may_build_on_it_and_one_of_theirs_with_its_name_stays_theirs(loaded):
    Path("my/recipe").mkdir(parents=True)
    Path("my/recipe/own.yaml").write_text("# @package _global_\ndefaults: [auto, _self_]\ntrain: {replay: 3}")
    assert loaded("-cd", "my", "recipe=own") == loaded("train.replay=3") | {"recipe": "own"}
    Path("my/recipe/auto.yaml").write_text("# @package _global_\ntrain: {replay: 3}")
    assert loaded("-cd", "my")["train.loss"] == "ce"


def test_a_defaults_list_may_choose_it(loaded):
    expected = loaded()
    Path("mine.yaml").write_text("defaults: [recipe: auto, _self_]\ntarget: {name: model}")
    assert {name: value for name, value, _ in walk(settings_from("-cd", ".", "-cn", "mine"))} == expected


def test_the_demo_has_its_method_and_the_named_recipe_keeps_its_own():
    demo = {name: value for name, value, _ in walk(settings_from())}
    method = [name for name in auto.METHOD if name.startswith("train.") and name != "train.min_steps"]
    method += ["train.decay_share", "train.feature_loss"]
    derived = chosen(config=LlamaConfig(**SMOLLM2))
    assert all(demo[name] == derived[name] for name in (*method, "drafter.kind", "drafter.target_layer_ids"))
    named = settings_from("recipe=smollm2")
    assert (named.recipe, named.train.loss, named.train.optimizer) == ("smollm2", "kl", "muon")


def test_a_run_keeps_its_choices_when_a_later_release_would_make_others(tiny_target, tiny_chats, monkeypatch, capsys):
    keys = "recipe=auto", f"target.name={tiny_target}", f"data.path={tiny_chats}", "device=cpu", "compile.enabled=false"
    keys += "data.row_tokens=128", "drafter.layers=1", "train.steps=4", "train.rows_per_step=1", "evaluate.prompts=0"
    unbroken = train_here("unbroken", *keys)
    crash_after(3, "run", *keys, "checkpoint.every=2")
    monkeypatch.setattr(auto, "RATE", 1.0)
    monkeypatch.setitem(auto.METHOD, "drafter.block_size", 3)
    assert_same_run(train_here("run", *keys), unbroken, 4)
    assert OmegaConf.load("run/config.yaml").drafter.block_size == 8
    assert "recipe=auto has" not in capsys.readouterr().out


def test_other_recipes_point_to_it_once(small, capsys):
    train_here("run", *small, "train.steps=1")
    train_here("run", "train.steps=2")
    assert capsys.readouterr().out.count("recipe=auto has") == 1


def test_it_takes_the_architecture_and_the_weights_of_drafter_init(small, unbroken):
    keys = [key for key in small if not key.startswith(("drafter.", "train.l", "train.o"))]
    seed = shutil.copytree(unbroken / "drafter", "seed")
    folder = train_here("run", "recipe=auto", *keys, f"drafter.init={seed}", "train.steps=1", "train.lr=1e-12")
    assert json.loads((folder / "drafter/config.json").read_text()) == json.loads(Path("seed/config.json").read_text())
    assert (folder / "drafter/model.safetensors").read_bytes() == Path("seed/model.safetensors").read_bytes()


def test_a_trained_drafter_gets_a_quarter_of_the_rate_and_no_feature_loss(small, unbroken):
    keys = "recipe=auto", *(key for key in small if key.startswith(("target.", "device"))), "drafter.block_size=4"
    new = settings_from(*keys, "drafter.layers=2").train  # The trained drafter has two layers too.
    trained = settings_from(*keys, f"drafter.init={unbroken / 'drafter'}").train
    assert trained.lr == pytest.approx(new.lr / 4, rel=0.05) and (new.feature_loss, trained.feature_loss) == (5, 0)


def test_a_self_check_that_finds_fp8_too_far_off_names_the_keys():
    limit = chosen()["target.fp8_tolerance"]
    assert "up to 14.7%" in accept_fp8(0.147, limit) and "up to 79.0%" in accept_fp8(0.79, None)
    with pytest.raises(UserError, match=r"51\.0%.* target\.fp8_tolerance=0\.3\. Set target\.precision=bf16"):
        accept_fp8(0.51, limit)


def test_a_mixture_runs_in_fp8_without_a_bound_on_its_features():
    got = chosen(config=Qwen3MoeConfig())
    assert (got["target.precision"], got["target.fp8_tolerance"]) == ("fp8", None)


def test_help_and_the_reference_mark_exactly_the_keys_that_auto_chooses():
    chosen = auto_values(Settings(), [], Qwen3Config(), Gpu((9, 0), 140 * 2**30))
    marked = {name for name, _, declared in walk(Settings()) if declared.metadata["auto"]}
    assert marked == set(chosen)
