"""A user's own training job of two ranks. Given keys, rank 0 refreshes a drafter between two of its steps."""

import json
import os
import random
import sys

import torch
import torch.distributed as dist

if __name__ == "__main__":
    out, *keys = sys.argv[1:]
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    random.seed(rank)
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for step in range(6):
        loss = (model(torch.randn(4, 8)) - random.random()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if keys and step == 2 and rank == 0:
            from dflash_ddp import api

            environment, group = dict(os.environ), dist.group.WORLD
            with torch.no_grad(), torch.autocast("cpu"):
                api.refresh(api.load_settings(*keys))
            assert dict(os.environ) == environment and dist.group.WORLD is group
    with open(f"{out}.{rank}", "w") as file:
        json.dump([losses, [weight.tolist() for weight in model.parameters()]], file)
    dist.destroy_process_group()
