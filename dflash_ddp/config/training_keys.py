"""The keys of the drafter, and of the job that trains it."""

from dataclasses import dataclass

from dflash_ddp.config.keys import key
from dflash_ddp.core.errors import UserError

LOSSES = ("ce", "dpace", "kl", "tv", "lk", "lk_hybrid", "dspark", "topk_kl")
OPTIMIZERS = ("adamw", "muon", "normuon")
SCHEDULES = ("cosine", "wsd", "linear", "trapezoid")
FITTED_TO_DATA = ("drafter.layers", "train.rows_per_step", "train.replay_lag")
TRACKERS = ("tensorboard", "wandb", "mlflow")


@dataclass
class DrafterSettings:
    kind: str = key("dflash", "The architecture.", among=("dflash", "dflash2", "dspark"), fixed=True)
    layers: int = key(5, "Transformer layers in the drafter.", least=1, fixed=True)
    heads: int | None = key(None, "Attention heads. Unset: the target's, up to 64.", least=1, fixed=True)
    kv_heads: int | None = key(None, "Key and value heads. Unset: the target's, up to 8.", least=1, fixed=True)
    mlp_size: int | None = key(None, "The MLP's width. Unset: the target's, up to 4 times hidden.", least=1, fixed=True)
    block_size: int = key(16, "Slots in a block: the anchor and the drafts after it.", least=2, fixed=True)
    target_layer_ids: list[int] | None = key(None, "Target layers to tap, from 0. Unset: evenly spaced.", fixed=True)
    mask_token_id: int | None = key(None, "The token in undrafted slots. Unset: an unused one.", least=0, fixed=True)
    sliding_window: int | None = key(None, "Context that sliding layers see. Unset: none slides.", least=1, fixed=True)
    full_layers: int = key(1, "With a window, this many last layers still see all context.", least=0, fixed=True)
    causal: bool | None = key(None, "Whether slots see only earlier ones. Unset: in sliding layers.", fixed=True)
    yarn_factor: float | None = key(
        None, "YaRN's factor; 1 is plain RoPE. Unset: drafter.init's, or else the target's.", least=1, fixed=True
    )
    yarn_length: int | None = key(
        None, "The context that it stretches. Unset: the target's whole one over the factor.", least=1, fixed=True
    )
    init: str | None = key(None, "A drafter to start from: a folder or a hub name. A checkpoint overrides it.")
    path: str | None = key(None, "The drafter to evaluate: a folder or a hub name. Unset: output_dir/drafter.")

    def check(self) -> None:
        if self.yarn_length is not None and self.yarn_factor is None:
            raise UserError(f"drafter.yarn_length={self.yarn_length} needs drafter.yarn_factor too.")
        if self.sliding_window is not None and self.full_layers >= self.layers:
            raise UserError(
                f"drafter.full_layers={self.full_layers} leaves none of drafter.layers={self.layers} to slide; "
                "lower it, or set drafter.sliding_window=null."
            )


@dataclass
class TrainSettings:
    epochs: int = key(6, "Passes over the corpus.", least=1)
    min_steps: int = key(0, "Small data gets more epochs, up to six passes, to reach this many steps.", least=0)
    steps: int | None = key(None, "Optimizer steps; when set, it overrides epochs.", least=1)
    rows_per_step: int = key(6, "Rows in one optimizer step, over all drafters: the global batch.", least=1, fixed=True)
    fit_to_data: list[str] = key(
        [], f"Keys that a new run may fit to the size of its data: any of {', '.join(FITTED_TO_DATA)}."
    )
    anchors_per_row: int = key(2048, "Blocks trained in each row.", least=1, fixed=True)
    anchors: str = key("random", "How a row's anchors are placed.", among=("random", "even"), fixed=True)
    lr: float = key(6e-4, "Peak learning rate.", above=0, fixed=True)
    lr_steps: int | None = key(
        None, "A longer run than this lowers the peak by the cube root of the ratio. Unset: never.", least=1, fixed=True
    )
    schedule: str = key("cosine", "How the rate falls; wsd and trapezoid hold it first.", among=SCHEDULES, fixed=True)
    decay_share: float = key(0.2, "With wsd or trapezoid, the share of steps in which the rate falls.", above=0, most=1)
    warmup_share: float = key(0.04, "Share of the steps in which the rate rises.", least=0, most=1, fixed=True)
    weight_decay: float = key(0.0, "Weight decay on matrices.", least=0, fixed=True)
    max_grad_norm: float = key(1.0, "The gradient is clipped to this norm.", above=0, fixed=True)
    gamma: float | None = key(None, "Slot k weighs exp(-(k-1)/gamma). Unset: by block size.", above=0, fixed=True)
    precision: str = key("bf16", "Its matmuls on a GPU; a CPU uses float32.", among=("bf16", "fp8"), fixed=True)
    optimizer: str = key("adamw", "AdamW always keeps norms and tables.", among=OPTIMIZERS, fixed=True)
    momentum: float = key(0.95, "The momentum of muon and normuon.", least=0, most=0.999, fixed=True)
    initialization: str = key(
        "random", "The first weights, without drafter.init.", among=("random", "target"), fixed=True
    )
    loss: str = key("ce", "The objective. drafter.kind=dspark brings its own.", among=LOSSES, fixed=True)
    dpace_alpha: float = key(
        0.5, "In dpace and topk_kl, the least share of its weight that a slot passes on.", above=0, most=1, fixed=True
    )
    feature_loss: float = key(0.0, "Weight of the loss on predicting the target's hidden states.", least=0, fixed=True)
    replay: int = key(1, "Times that each row's features are used, with fresh anchors.", least=1, fixed=True)
    replay_lag: int = key(1, "New batches between two uses of a row; each is held in memory.", least=1, fixed=True)
    max_skipped_steps: int = key(10, "The run stops after this many non-finite steps in a row.", least=1)
    guard: bool = key(True, "Stop a run that diverges or learns nothing in its first half.")

    def check(self) -> None:
        if unknown := set(self.fit_to_data) - set(FITTED_TO_DATA):
            raise UserError(f"train.fit_to_data cannot hold {min(unknown)}; it takes {', '.join(FITTED_TO_DATA)}.")


@dataclass
class ValidationSettings:
    every: int = key(1000, "Validate on the held-out data after this many steps, and at the end; 0 never.", least=0)


@dataclass
class MonitorSettings:
    trackers: list[str] = key([], f"Where else the metrics go: any of {', '.join(TRACKERS)}.")

    def check(self) -> None:
        if unknown := set(self.trackers) - set(TRACKERS):
            raise UserError(f"monitor.trackers cannot hold {min(unknown)}; it takes {', '.join(TRACKERS)}.")


@dataclass
class TopologySettings:
    drafters: int | None = key(None, "Ranks that train the drafter. Unset: three in eight.", least=1)
    shard_optimizer: bool = key(True, "Divide the optimizer's state and work among the drafters.")


@dataclass
class CompileSettings:
    enabled: bool = key(True, "Compile the drafter's step. Without it attention is dense: for debugging only.")
    cache_dir: str | None = key(None, "The persistent compile cache. Unset: ~/.cache/dflash_ddp.")


@dataclass
class CheckpointSettings:
    every: int = key(1000, "Save after this many steps; 0 never does.", least=0)
    every_s: float = key(1800.0, "Save after this many seconds; 0 never does.", least=0)
    keep: int = key(2, "How many checkpoints stay.", least=1)


@dataclass
class DistributedSettings:
    timeout_s: float = key(300.0, "How long a rank may be silent or stuck before the job ends.", least=2)
    idle_s: float = key(1800.0, "How long a load, compile or save may use neither processor nor disk.", least=2)
    share_gpu: bool = key(False, "Let several ranks use one GPU: for trying the pipeline, not for speed.")
