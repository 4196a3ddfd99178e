"""The hidden-state servers of launch/vllm.sh: their memory, their arguments, and their share of the GPUs."""

import re
import shutil

import pytest
from harness import settings_from
from omegaconf import OmegaConf
from server_shapes import PLANNED, SHAPES, estimated_bytes, settings_maker

from dflash_ddp.cli import vllm_launcher
from dflash_ddp.config import Settings
from dflash_ddp.core.devices import GIB
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config
from dflash_ddp.engines.launcher import last_value
from dflash_ddp.engines.sizing import ServerMemory, StateCache, sized_arguments

H100 = ServerMemory(int(79.2 * GIB))


@pytest.fixture(scope="module")
def settings_of(tmp_path_factory):
    return settings_maker(tmp_path_factory.mktemp("shapes"))


@pytest.mark.parametrize(("shape", "gpus", "layers", "length"), PLANNED)
def test_the_estimate_is_what_vllms_planner_gave(settings_of, shape, gpus, layers, length):
    mib = estimated_bytes(settings_of(shape, gpus, length), layers) // 2**20
    assert mib == PLANNED[shape, gpus, layers, length]


def test_a_hybrids_server_gets_a_length_that_fills_its_blocks_and_no_more_sequences_than_blocks(settings_of):
    arguments = sized_arguments(settings_of("hybrid"), 11, H100)
    length = int(last_value(arguments, "--max-model-len"))
    cache = StateCache(load_config(settings_of("hybrid").target), 11, 1)
    assert cache.request_bytes(length) < 17 * GIB and cache.request_bytes(8192 + 512 + 1) > H100.total
    assert int(last_value(arguments, "--max-num-seqs")) * 56 * 2**20 < cache.request_bytes(length)  # 56 MiB a block
    assert "--language-model-only" in arguments and last_value(arguments, "--block-size") == "896"


def test_only_a_target_with_sliding_layers_has_all_its_layers_share_their_blocks(settings_of):
    sized = {shape: sized_arguments(settings_of(shape), 6, ServerMemory(140 * GIB)) for shape in SHAPES}
    assert [shape for shape in SHAPES if "--disable-hybrid-kv-cache-manager" in sized[shape]] == ["sliding"]


@pytest.mark.parametrize("length", [16384, 32768])
def test_a_server_that_cannot_fit_is_refused_with_keys_that_each_make_it_fit(settings_of, length):
    with pytest.raises(UserError, match=f"data.max_length={length} and") as caught:
        sized_arguments(settings_of("hybrid", length=length), 11, H100)
    advice = str(caught.value).partition("It fits with")[2]
    shorter, taps, gpus = map(int, re.search(r"max_length=(\d+), .* (\d+) taps .*gpus=(\d)", advice).groups())
    sized_arguments(settings_of("hybrid", length=shorter), 11, H100)
    sized_arguments(settings_of("hybrid", length=length), taps + 1, H100)
    sized_arguments(settings_of("hybrid", gpus, length), 11, H100)
    with pytest.raises(UserError):
        sized_arguments(settings_of("hybrid", length=shorter + 1024), 11, H100)


def test_the_estimate_follows_the_users_limit_and_leaves_room_on_a_shared_gpu(settings_of):
    with pytest.raises(UserError, match=r"may use 7.9.*No single key"):
        sized_arguments(settings_of("hybrid", vllm_args=["--gpu_memory_utilization", "0.1"]), 11, H100)
    with pytest.raises(UserError, match="give a share"):
        sized_arguments(settings_of("dense", vllm_args=["--gpu-memory-utilization=half"]), 11, H100)
    sized_arguments(settings_of("hybrid", length=16384, vllm_args=["--quantization=fp8_per_channel"]), 11, H100)
    shared = sized_arguments(settings_of("dense"), 6, ServerMemory(H100.total, share=0.5))
    assert 0.4 < float(last_value(shared, "--gpu-memory-utilization")) < 0.5


def test_topology_drafters_counts_the_drafters_of_all_nodes(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.delenv("NPROC", raising=False)
    monkeypatch.setenv("NODES", "2")

    def divided(drafters):
        return vllm_launcher._divide_gpus(Settings().with_values({"topology.drafters": drafters}))

    assert divided(2) == (["4"], [["5"], ["6"], ["7"]])
    assert divided(6) == (["4", "5", "6"], [["7"]])
    for impossible in (3, 8):
        with pytest.raises(UserError, match=f"topology.drafters={impossible} counts the drafters of all NODES=2"):
            divided(impossible)


@pytest.mark.parametrize(
    ("url", "resumes_with_it"), [("http://127.0.0.1:1", True), ("unix://localhost/tmp/dflash-k_3x/vllm.sock", False)]
)
def test_evaluate_inherits_no_server_and_train_none_of_the_scripts(unbroken, tmp_path, url, resumes_with_it):
    run = shutil.copytree(unbroken, tmp_path / "run")
    saved = OmegaConf.load(run / "config.yaml")
    saved.features.url = [url]
    OmegaConf.save(saved, run / "config.yaml")
    assert settings_from(f"output_dir={run}", export=True).features.url is None
    assert settings_from(f"output_dir={run}", f"features.url={url}", export=True).features.url == url
    assert settings_from(f"output_dir={run}", init=True).features.url == ([url] if resumes_with_it else None)
