"""Short runs of each kind, with replay, distillation, Muon and validation."""

from tiny import read_jsonl

EXTRAS = ("train.replay=3", "train.replay_lag=2", "train.optimizer=muon", "train.schedule=wsd", "validation.every=4")


RECIPES = {
    "dflash": ("train.loss=dpace", *EXTRAS),
    "dflash2": ("drafter.kind=dflash2", "train.loss=kl", *EXTRAS),
    "dspark": ("drafter.kind=dspark", "train.loss=dspark", *EXTRAS),
    "auto": (
        *("recipe=auto", *EXTRAS, "drafter.kind=dflash2"),
        *("train.loss=topk_kl", "train.optimizer=normuon", "train.schedule=trapezoid"),
    ),
}


RUN = ("train.steps=14", "evaluate.prompts=2", "evaluate.max_new_tokens=12", "data.holdout=8")


def validations(folder):
    return {line["step"]: line["validation_loss"] for line in read_jsonl(folder / "metrics.jsonl") if len(line) > 13}
