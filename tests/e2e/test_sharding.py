"""Run as a script, this file is one of the two ranks that share each target."""

import subprocess
import sys

import torch
import torch.distributed as dist
from families import CPU, FAMILIES, TAPS, conversations, features_alone, features_packed, load_target, reference, saved
from tiny import ROOT, environment

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.evaluation.decoding import decode_plainly
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.sampling import Sampler

CHATS, PROMPT = conversations([21, 1, 40]), [5, 6, 7]


def stored_bytes(layers):
    return sum(share.untyped_storage().nbytes() for share in layers.parameters())


def run_rank(rank, scratch, *folders):
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=int(rank), world_size=2)
    results = []
    for folder in folders:
        settings = TargetSettings(name=folder, gpus=2)
        target, _ = load_target(settings, TAPS, CPU, CHATS, dist.group.WORLD)
        tokens = decode_plainly(load_model(settings, CPU, dist.group.WORLD), PROMPT, 4, [], Sampler()).tokens
        packed = target.packing is not None
        results.append((features_packed(target, CHATS), tokens, packed, stored_bytes(target.decoder.layers)))
    torch.save(results, f"{scratch}/{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_hold_half_of_each_family_and_give_the_same_features_and_text(tmp_path):
    folders = [saved(family).name for family in FAMILIES]
    env = environment(CUDA_VISIBLE_DEVICES="")
    env["PYTHONPATH"] += f":{ROOT / 'tests/support'}"
    ranks = [subprocess.Popen([sys.executable, __file__, rank, tmp_path, *folders], env=env) for rank in "01"]
    try:
        assert [rank.wait(timeout=400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for family, *results in zip(FAMILIES, *(torch.load(tmp_path / f"{rank}.pt") for rank in "01"), strict=True):
        model = reference(saved(family))
        text = model.generate(torch.tensor([PROMPT]), max_new_tokens=4, do_sample=False, eos_token_id=None)[0].tolist()
        whole = sum(weight.nbytes for weight in model.get_decoder().layers[: TAPS[-1] + 1].parameters())
        for features, tokens, packed, stored in results:
            torch.testing.assert_close(features, features_alone(model, CHATS), atol=5e-4, rtol=1e-3, msg=family)
            assert packed and PROMPT + tokens == text, family
            assert stored < (0.6 if family == "gemma4_text" else 0.55) * whole, family  # Its many norms stay whole.


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
