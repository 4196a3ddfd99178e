"""Every section of the settings, with each key's default, description and legal values."""

import math
import re
from dataclasses import dataclass
from typing import Any

from dflash_ddp.config.keys import key
from dflash_ddp.core.errors import UserError

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
# data.columns can name the user's column for each of these.
COLUMNS = ("messages", "prompt", "input", "answer", "system", "tools", "images", "text")
# These arguments of a chat template come from the data, so data.template_kwargs may not set them.
NOT_VARIABLES = ("messages", "conversation", "tools", "tokenize", "add_generation_prompt", "continue_final_message")
# Everything else about a kind is in drafter/kinds/. These facts are here since settings are checked without torch.
DRAFTER_KINDS = ("dflash", "dflash2", "dspark")
OWN_LOSSES = {"dspark": "dspark"}  # Choosing one of these kinds also chooses its train.loss.
UNFIT_LOSSES = {("dspark", "topk_kl"): "cannot train DSpark's Markov head"}  # by kind and loss, why they do not fit
LOSSES = ("ce", "dpace", "kl", "tv", "lk", "lk_hybrid", "dspark", "topk_kl")
OPTIMIZERS = ("adamw", "muon", "normuon")
SCHEDULES = ("cosine", "wsd", "linear", "trapezoid")
FITTED_TO_DATA = ("train.rows_per_step", "train.replay_lag")
TRACKERS = ("tensorboard", "wandb", "mlflow")
DECODED_TOKENS = 128  # The prompts that evaluate.decoded counts are decoded for at most this many tokens.


@dataclass
class TargetSettings:
    name: str = key(
        DEFAULT_TARGET,
        "The target model, which the drafter is to speed up: a Hugging Face Hub name or a folder.",
        fixed=True,
    )
    revision: str | None = key(None, "The branch, tag or commit of the target on the Hugging Face Hub.", fixed=True)
    precision: str = key(
        "bf16",
        "The precision of the target's matmuls on a GPU. A CPU always uses float32.",
        among=("bf16", "fp8"),
        fixed=True,
        auto=True,
    )
    fp8_tolerance: float | None = key(
        None,
        "The largest relative error that FP8 may cause in the target's hidden states before the start-up check stops "
        "the run. If unset, only a gross error stops the run.",
        above=0,
        auto=True,
    )
    fast: bool = key(
        True,
        "Whether to run the target through our compiled layers, if its model family has them. Otherwise it runs "
        "through the layers of transformers.",
    )
    gpus: int = key(1, "The number of GPUs that share one copy of the target, by tensor parallelism.", least=1)
    trust_remote_code: bool = key(False, "Whether transformers may run the Python code that comes with the target.")
    merged_dir: str | None = key(
        None,
        "The folder in which a target that is a LoRA adapter is merged with its base model. If unset, it is in "
        "~/.cache/dflash_ddp.",
    )


@dataclass
class FeatureSettings:
    url: Any = key(
        None,
        "A vLLM server that supplies the target's hidden states, or a list of such servers. The job then does not "
        "load the target itself.",
    )
    path: str | None = key(
        None,
        "A folder of the target's stored hidden states. The capture command writes it, and the train command reads it "
        "instead of loading the target.",
    )
    precision: str = key(
        "bf16",
        "The precision in which the capture command stores the hidden states of the tapped layers.",
        among=("bf16", "fp8"),
    )
    rows_ahead: int = key(
        4,
        "The number of packed rows whose hidden states each rank prefetches into host memory, from servers or from "
        "files.",
        least=1,
    )
    concurrency: int = key(
        16, "The number of requests for hidden states that each rank has in flight, over all servers.", least=1
    )
    timeout_s: float = key(120.0, "The seconds to wait for a server to send one conversation's hidden states.", above=0)
    retries: int = key(4, "How many times a failed request for hidden states is retried.", least=0)
    patience_s: float = key(
        300.0,
        "The seconds to wait while no server of hidden states answers. After that the run saves a checkpoint and ends.",
        above=0,
    )
    vllm_args: list[str] = key(
        [], "Extra arguments for each vLLM server that is started by launch/vllm.sh. They override ours."
    )

    @property
    def external(self) -> bool:
        """Whether a run takes its hidden states from servers or files, and so does not load the target."""
        return self.url is not None or self.path is not None


@dataclass
class DataSettings:
    path: Any = key(
        None,
        "The conversations or prompts to use: a file, a folder, a glob, a Hugging Face Hub name, or a list of those. "
        "If unset, the small set that comes with the package is used.",
    )
    synthesize: Any = key(
        None,
        "The number of prompts that the target writes for itself, into output_dir/prompts.jsonl, in addition to any "
        "data.path. With auto, train.gpu_hours sets the number. A new run with a budget and no data.path gets auto.",
        fixed=True,
    )
    limit: int | None = key(
        None,
        "The most records to use. They are drawn evenly from all of the data, and the seed does not change them.",
        least=1,
        fixed=True,
    )
    subset: str | None = key(None, "The subset to read from a Hub data set, or from a folder that has subsets.")
    split: str | None = key(None, "The split to read from a Hub data set or a folder. If unset, it is train.")
    columns: Any = key(
        None, "The names of your data's columns, such as {prompt:q,answer:a}. If unset, the usual names are recognized."
    )
    weights: list[float] | None = key(
        None,
        "The mixing weights, one for each entry of data.path. Each sets that entry's share of the tokens that are "
        "trained on. If unset, every conversation counts once.",
        fixed=True,
    )
    deduplicate: bool = key(
        True, "Whether to train only once on an answer that a data source repeats, as request logs do.", fixed=True
    )
    max_length: int = key(
        3072,
        "The length of the longest training sequence, in tokens. Longer ones are cut at the end.",
        least=2,
        fixed=True,
        auto=True,
    )
    split_limit: int = key(
        32,
        "A chat template that rewrites earlier turns splits a conversation into several sequences. Together they may "
        "have at most this many times data.max_length tokens.",
        least=1,
        fixed=True,
    )
    row_tokens: int = key(
        12288,
        "The tokens in a row. Sequences are packed into rows of this fixed length, and a longer sequence is processed "
        "in chunks of this length.",
        least=2,
        fixed=True,
        auto=True,
    )
    holdout: int = key(
        128,
        "The number of conversations that are kept out of training, for validation and evaluation.",
        least=0,
        fixed=True,
    )
    thinking: bool | None = key(
        None,
        "Whether the chat template's thinking mode is on. If unset, it is on for conversations that hold reasoning, "
        "and the others normally get the template's default.",
        fixed=True,
    )
    template_kwargs: dict[str, Any] = key({}, "Extra variables for the target's chat template.", fixed=True)
    image_root: str | None = key(
        None,
        "The folder that the paths of images start from, and may not leave. If unset, it is the data file's folder.",
    )
    max_pixels: int | None = key(
        None,
        "The most pixels that an image has once the target's processor has scaled it, which limits its tokens. Give "
        "the limit that you serve with. If unset, the processor's own limit holds.",
        least=1,
        fixed=True,
    )
    fetch_images: bool = key(
        False,
        "Whether to download the images that the data gives by an http address. Otherwise it skips those records.",
    )
    cache_dir: str | None = key(
        None, "The folder for the corpus, which is the tokenized and packed data. If unset, it is output_dir/corpus."
    )
    workers: int | None = key(
        None,
        "The number of processes that tokenize the data. If unset, there is one for each core, up to 8, or a single "
        "one for small data.",
        least=1,
    )

    def __post_init__(self) -> None:
        if isinstance(self.synthesize, str) and self.synthesize.isdecimal():  # An environment variable gives text.
            self.synthesize = int(self.synthesize)

    @property
    def in_chunks(self) -> bool:
        """Whether a sequence may be longer than a row, and so be processed in chunks."""
        return self.max_length > self.row_tokens

    def check(self) -> None:
        is_a_count = type(self.synthesize) is int and self.synthesize >= 0
        if not is_a_count and self.synthesize not in (None, "auto"):
            raise UserError(f"data.synthesize={self.synthesize} is not possible: it must be a whole number, or auto.")
        self._check_columns()
        if reserved := set(self.template_kwargs) & set(NOT_VARIABLES):
            raise UserError(f"data.template_kwargs cannot set {min(reserved)}, which comes from the data; remove it.")
        self._check_weights()

    def _check_columns(self) -> None:
        columns = self.columns or {}
        if not isinstance(columns, dict) or not all(isinstance(name, str) for name in columns.values()):
            raise UserError(f"data.columns={columns} is not possible; write 'data.columns={{prompt:q,answer:a}}'.")
        if unknown := [name for name in columns if name not in COLUMNS]:
            raise UserError(f"data.columns cannot name {unknown[0]}; it takes {', '.join(COLUMNS)}.")

    def _check_weights(self) -> None:
        if self.weights is None:
            return
        entries = len(self.path) if isinstance(self.path, list | tuple) else 1
        own = ""
        if self.synthesize and self.path is not None:
            entries += 1
            own = ", with the prompts of data.synthesize as the last"
        if len(self.weights) != entries or not all(0 < weight < math.inf for weight in self.weights):
            raise UserError(
                f"data.weights={self.weights} is not possible: it needs one number above 0 for each entry of "
                f"data.path, which has {entries}{own}. To use no weights, give data.weights=null."
            )


@dataclass
class DrafterSettings:
    kind: str = key("dflash", "The drafter's architecture.", among=DRAFTER_KINDS, fixed=True, auto=True)
    layers: int = key(5, "The number of transformer layers in the drafter.", least=1, fixed=True)
    heads: int | None = key(
        None,
        "The number of attention heads in the drafter. If unset, it has as many as the target, up to 64.",
        least=1,
        fixed=True,
    )
    kv_heads: int | None = key(
        None,
        "The number of key and value heads in the drafter. If unset, it has as many as the target, up to 8.",
        least=1,
        fixed=True,
        auto=True,
    )
    mlp_size: int | None = key(
        None,
        "The width of the drafter's MLP. If unset, it is that of the target's MLP, up to 4 times the hidden size.",
        least=1,
        fixed=True,
    )
    block_size: int = key(
        16,
        "The positions in a block, which the drafter fills in one pass. The first holds the anchor, which is the last "
        "known token, and the draft tokens follow it.",
        least=2,
        fixed=True,
        auto=True,
    )
    target_layer_ids: list[int] | None = key(
        None,
        "The tapped layers: those layers of the target whose hidden states the drafter reads, counted from 0. If "
        "unset, they are evenly spaced.",
        fixed=True,
        auto=True,
    )
    mask_token_id: int | None = key(
        None,
        "The token that fills the positions which are yet to be drafted. If unset, a token that the target does not "
        "use is chosen.",
        least=0,
        fixed=True,
    )
    sliding_window: int | None = key(
        None,
        "The tokens of context that the drafter's sliding-window layers see. If unset, all layers see the whole "
        "context.",
        least=1,
        fixed=True,
        auto=True,
    )
    full_layers: int = key(
        1,
        "How many of the drafter's last layers still see the whole context when drafter.sliding_window is set.",
        least=0,
        fixed=True,
        auto=True,
    )
    causal: bool | None = key(
        None,
        "Whether each position in a block attends only to the earlier ones. If unset, only the sliding-window layers "
        "are causal.",
        fixed=True,
        auto=True,
    )
    yarn_factor: float | None = key(
        None,
        "The YaRN factor of the drafter's RoPE, where 1 means no scaling. If unset, the scaling is that of "
        "drafter.init, or else that of the target.",
        least=1,
        fixed=True,
    )
    yarn_length: int | None = key(
        None,
        "The original context length that YaRN stretches. If unset, it is the target's context length divided by "
        "drafter.yarn_factor.",
        least=1,
        fixed=True,
    )
    init: str | None = key(
        None,
        "A trained drafter to fine-tune: its folder, a run's folder, a checkpoint or a Hugging Face Hub name. A run "
        "that has a checkpoint of its own resumes from that instead.",
    )
    path: str | None = key(
        None,
        "The drafter to evaluate or to load from Python: a folder or a Hugging Face Hub name. If unset, it is "
        "output_dir/drafter.",
    )

    def check(self) -> None:
        if self.yarn_length is not None and self.yarn_factor is None:
            raise UserError(f"drafter.yarn_length={self.yarn_length} needs drafter.yarn_factor too.")
        if self.sliding_window is not None and self.full_layers >= self.layers:
            raise UserError(
                f"drafter.full_layers={self.full_layers} leaves none of drafter.layers={self.layers} with a sliding "
                "window. Lower drafter.full_layers, or set drafter.sliding_window=null."
            )


@dataclass
class TrainSettings:
    epochs: int = key(6, "The number of passes over the training data.", least=1, auto=True)
    min_steps: int = key(
        0,
        "Small data gets extra epochs until the run has this many optimizer steps, but at most six passes in all.",
        least=0,
        auto=True,
    )
    steps: int | None = key(
        None, "The number of optimizer steps. If set, it overrides train.epochs and train.gpu_hours.", least=1
    )
    gpu_hours: float | None = key(
        None,
        "A budget for the whole job, in hours times ranks. The run measures its speed, and then chooses how many "
        "prompts to answer and how many steps to make. If set, it overrides train.epochs.",
        above=0,
        fixed=True,
    )
    rows_per_step: int = key(
        6,
        "The global batch size: the number of packed rows in one optimizer step, over all drafter ranks. Each row has "
        "data.row_tokens tokens.",
        least=1,
        fixed=True,
        auto=True,
    )
    fit_to_data: list[str] = key(
        [],
        f"The keys that a new run may adjust once it knows the size of its data: any of {', '.join(FITTED_TO_DATA)}.",
        auto=True,
    )
    anchors_per_row: int = key(
        2048,
        "The number of blocks that are trained in each packed row. Each block starts at an anchor, which is a token "
        "of the row.",
        least=1,
        fixed=True,
        auto=True,
    )
    anchors: str = key(
        "random",
        "How the anchors, at which the training blocks start, are spread over a row.",
        among=("random", "even"),
        fixed=True,
        auto=True,
    )
    lr: float = key(6e-4, "The peak learning rate.", above=0, fixed=True, auto=True)
    lr_steps: int | None = key(
        None,
        "A run with more steps than this divides its peak learning rate by the cube root of the ratio. If unset, the "
        "peak does not depend on the run's length.",
        least=1,
        fixed=True,
        auto=True,
    )
    schedule: str = key(
        "cosine",
        "The learning-rate schedule after the warm-up. wsd and trapezoid hold the peak before they decay.",
        among=SCHEDULES,
        fixed=True,
        auto=True,
    )
    decay_share: float = key(
        0.2,
        "The share of the steps in which the learning rate decays, under the wsd and trapezoid schedules.",
        above=0,
        most=1,
        auto=True,
    )
    warmup_share: float = key(
        0.04,
        "The share of the steps, from 0 to 1, in which the learning rate rises to its peak.",
        least=0,
        most=1,
        fixed=True,
    )
    weight_decay: float = key(0.0, "The weight decay of the drafter's weight matrices.", least=0, fixed=True, auto=True)
    max_grad_norm: float = key(1.0, "The norm to which the gradient is clipped.", above=0, fixed=True)
    gamma: float | None = key(
        None,
        "How fast the loss's weight decays along a block: draft token k has the weight exp(-(k-1)/gamma). If unset, "
        "it follows from drafter.block_size.",
        above=0,
        fixed=True,
    )
    precision: str = key(
        "bf16",
        "The precision of the drafter's matmuls when it trains on a GPU. A CPU always uses float32.",
        among=("bf16", "fp8"),
        fixed=True,
        auto=True,
    )
    optimizer: str = key(
        "adamw",
        "The optimizer for the weight matrices. Norm weights and embedding tables always use AdamW.",
        among=OPTIMIZERS,
        fixed=True,
        auto=True,
    )
    momentum: float = key(
        0.95, "The momentum of the muon and normuon optimizers.", least=0, most=0.999, fixed=True, auto=True
    )
    initialization: str = key(
        "random",
        "Whether a new drafter's weights start at random or are copied from the target. With drafter.init, "
        "target only evens out the scales of the drafter's inputs.",
        among=("random", "target"),
        fixed=True,
        auto=True,
    )
    loss: str = key(
        "ce",
        "The training loss. Choosing drafter.kind=dspark also chooses the dspark loss.",
        among=LOSSES,
        fixed=True,
        auto=True,
    )
    dpace_alpha: float = key(
        0.5,
        "The dpace and topk_kl losses weigh a draft token by how likely the earlier ones in its block are to be "
        "accepted. This is the least that each of those probabilities counts as.",
        above=0,
        most=1,
        fixed=True,
        auto=True,
    )
    feature_loss: float = key(
        0.0,
        "The weight of an auxiliary loss, in which the drafter's layers predict the target's hidden states. 0 turns "
        "it off.",
        least=0,
        fixed=True,
        auto=True,
    )
    replay: int = key(
        1,
        "How many times the drafter trains on each row's hidden states once the target has computed them. Each use "
        "has new anchors.",
        least=1,
        fixed=True,
        auto=True,
    )
    replay_lag: int = key(
        1,
        "The number of new batches between two uses of a row, when train.replay is above 1. The waiting batches are "
        "held in GPU memory.",
        least=1,
        fixed=True,
        auto=True,
    )
    max_skipped_steps: int = key(
        10,
        "Rows and steps whose values are not finite are skipped. The run stops after this many such steps in a row.",
        least=1,
    )
    guard: bool = key(True, "Whether to stop a run that diverges or learns nothing during its first half.")

    @property
    def budget(self) -> float | None:
        """The GPU-hours that decide the run's length, if any do."""
        return None if self.steps else self.gpu_hours

    def check(self) -> None:
        if unknown := set(self.fit_to_data) - set(FITTED_TO_DATA):
            raise UserError(f"train.fit_to_data cannot hold {min(unknown)}; it takes {', '.join(FITTED_TO_DATA)}.")


@dataclass
class ValidationSettings:
    every: int = key(
        1000,
        "The number of steps between validations on the held-out data. The last step is validated too. 0 turns "
        "validation off.",
        least=0,
    )


@dataclass
class MonitorSettings:
    trackers: list[str] = key([], f"The experiment trackers that also get the metrics: any of {', '.join(TRACKERS)}.")

    def check(self) -> None:
        if unknown := set(self.trackers) - set(TRACKERS):
            raise UserError(f"monitor.trackers cannot hold {min(unknown)}; it takes {', '.join(TRACKERS)}.")


@dataclass
class TopologySettings:
    drafters: Any = key(
        None,
        "The number of ranks that train the drafter, while the others run the target. all gives every rank both roles, "
        "and auto takes the fastest layout. If unset, it is 3 on eight GPUs, and auto on any other number.",
    )
    generators: int | None = key(
        None,
        "The number of the target's ranks that go on generating answers while the others train. With 0, all answers "
        "are generated first. If unset, the fastest number is chosen.",
        least=0,
    )
    shard_optimizer: bool = key(True, "Whether to divide the optimizer's state and work among the drafter ranks.")

    def __post_init__(self) -> None:
        if isinstance(self.drafters, str) and self.drafters.isdecimal():  # An environment variable gives text.
            self.drafters = int(self.drafters)

    def check(self) -> None:
        is_a_count = type(self.drafters) is int and self.drafters >= 1
        if not is_a_count and self.drafters not in (None, "auto", "all"):
            raise UserError(
                f"topology.drafters={self.drafters} is not possible: it must be at least 1, or auto, or all."
            )


@dataclass
class CompileSettings:
    enabled: bool = key(
        True,
        "Whether to compile the drafter's training step. Without compilation attention is dense and slow, so turn it "
        "off only for debugging.",
    )
    cache_dir: str | None = key(
        None, "The folder of the persistent compile cache. If unset, it is in ~/.cache/dflash_ddp."
    )


@dataclass
class CheckpointSettings:
    every: int = key(1000, "The number of steps between checkpoints. 0 turns off saving by steps.", least=0)
    every_s: float = key(1800.0, "The seconds between checkpoints. 0 turns off saving by time.", least=0)
    keep: int = key(2, "The number of recent checkpoints to keep.", least=1)


@dataclass
class DistributedSettings:
    timeout_s: float = key(300.0, "The seconds for which a rank may be silent or stuck before the job ends.", least=2)
    idle_s: float = key(
        1800.0,
        "The seconds for which loading, compiling or saving may use neither the CPU nor the disk before the job ends.",
        least=2,
    )
    share_gpu: bool = key(
        False, "Whether several ranks may use the same GPU. That serves for trying the pipeline, not for speed."
    )


@dataclass
class PrepareSettings:
    show: int = key(
        0, "The number of training sequences to print, with the tokens that are trained on marked.", least=0
    )
    out: str | None = key(None, "A JSON Lines file to which the input_ids and loss_mask of each sequence are written.")


@dataclass
class RegenerateSettings:
    out: str | None = key(
        None,
        "The JSON Lines file for the generated answers. An unfinished file is continued. If unset, the train command "
        "writes answers.jsonl in output_dir.",
    )
    share: float | None = key(
        None,
        "The share of the already answered conversations whose answers the target replaces. If unset, the regenerate "
        "command replaces all, and the train command replaces none.",
        least=0,
        most=1,
    )
    in_train: bool | None = key(
        None,
        "Whether the train command generates answers first. If unset, it does so if any prompt has no answer. Giving "
        "regenerate.share turns it on.",
    )
    engine: str = key(
        "auto",
        "The engine that generates the answers, unless regenerate.url is set. auto uses vLLM where that is installed "
        "and faster.",
        among=("auto", "transformers", "vllm"),
    )
    precision: str = key(
        "bf16",
        "The precision of the target's weights and KV cache while it generates answers.",
        among=("bf16", "fp8"),
        auto=True,
    )
    vllm_args: list[str] = key(
        [], "Extra arguments for each vLLM server that is started to generate answers. They override ours."
    )
    vllm_concurrency: int = key(
        256, "The number of requests in flight to each vLLM server that is started to generate answers.", least=1
    )
    max_new_tokens: int = key(2048, "The length of the longest generated answer, in tokens.", least=1)
    temperature: float = key(0.0, "The sampling temperature of the generated answers. 0 is greedy decoding.", least=0)
    top_p: float = key(
        1.0,
        "Generated answers are sampled from the top tokens that together have this much probability.",
        above=0,
        most=1,
    )
    top_k: int = key(0, "Generated answers are sampled from this many top tokens. 0 allows all tokens.", least=0)
    batch_size: int = key(
        0,
        "The number of answers that each process generates at once through transformers. 0 chooses it from the free "
        "memory.",
        least=0,
    )
    url: Any = key(
        None,
        "An OpenAI-compatible server that generates the answers, or a list of such servers. If unset, the job runs "
        "the target itself.",
    )
    model: str | None = key(
        None, "The name under which the servers in regenerate.url know the target. If unset, it is target.name."
    )
    concurrency: int = key(64, "The number of requests in flight, over all servers in regenerate.url.", least=1)
    timeout_s: float = key(900.0, "The seconds to wait for an answer from a server that shows no progress.", above=0)
    retries: int = key(
        12,
        "How many times a failed request for an answer is retried. The pauses between the tries double, up to 30 s.",
        least=0,
    )


@dataclass
class EvaluateSettings:
    name: str | None = key(
        None,
        "The name of the result, which is kept as evaluations/NAME.json. If unset, it is named after the drafter and "
        "the prompts.",
    )
    suites: list[str] = key(
        [], "The standard benchmarks to evaluate on: any of gsm8k, math500, humaneval, mbpp, mt_bench."
    )
    suite_dir: str | None = key(
        None,
        "A folder with a file for each standard benchmark, such as gsm8k.jsonl. If unset, they are downloaded from "
        "the Hugging Face Hub.",
    )
    path: Any = key(
        None,
        "Your own prompts to evaluate on, in any form that data.path takes. If neither this nor evaluate.suites is "
        "set, the held-out prompts are used.",
    )
    group_by: str | None = key(
        None,
        "The column of evaluate.path by which the results are grouped. If unset, a column named category is used if "
        "there is one.",
    )
    prompts: int = key(
        16,
        "The number of conversations to evaluate from each set of prompts, with all their turns. 0 skips the "
        "evaluation.",
        least=0,
        auto=True,
    )
    max_new_tokens: int = key(128, "The length of the longest answer in an evaluation, in tokens.", least=2, auto=True)
    temperature: float = key(0.0, "The sampling temperature of an evaluation. 0 is greedy decoding.", least=0)
    top_p: float = key(
        1.0, "An evaluation samples from the top tokens that together have this much probability.", above=0, most=1
    )
    top_k: int = key(0, "An evaluation samples from this many top tokens. 0 allows all tokens.", least=0)
    drafts: list[int] = key(
        [1, 2, 3, 5, 7, 11, 15],
        "The numbers of draft tokens for which the acceptance length is also scored, besides that of the whole block.",
    )
    decoded: int = key(
        4,
        "The number of prompts that are also decoded for real, with and without the drafter, to check the scored "
        "acceptance length.",
        least=0,
    )
    url: str | None = key(
        None,
        "A vLLM, SGLang or llama.cpp server that runs the target with the drafter. Its acceptance length and its "
        "speed are measured.",
    )
    variant: str | None = key(
        None,
        "A label, such as fp8, for any options that you added to the printed serving command when you started the "
        "server in evaluate.url. Results are kept apart by this label.",
    )
    baseline_url: str | None = key(
        None,
        "A server that runs the target without a drafter. The speedup of the server in evaluate.url, which must use "
        "the same engine, is measured against it.",
    )
    concurrency: list[int] = key(
        [1, 4, 16],
        "The numbers of concurrent requests at which a server is timed. With [], only its acceptance length is "
        "measured.",
    )
    requests_per_client: int = key(
        8, "The number of requests that each concurrent client sends while a server is timed.", least=1
    )

    def check(self) -> None:
        if self.name is not None and not re.fullmatch(r"\w[\w .,=+-]{0,59}", self.name):
            raise UserError(
                f"evaluate.name={self.name} cannot name a file: use up to 60 letters, digits, spaces and _.,=+-, "
                "starting with a letter or digit."
            )
        for name, numbers in (("drafts", self.drafts), ("concurrency", self.concurrency)):
            if not all(1 <= number <= 1024 for number in numbers):
                raise UserError(f"evaluate.{name}={numbers} is not possible: each must be from 1 to 1024.")
        if self.group_by is not None and self.path is None:
            raise UserError("evaluate.group_by names a column of evaluate.path, which is not set.")


@dataclass
class RefreshSettings:
    min_records: int = key(100, "The refresh command does nothing until the data has this many new records.", least=1)


@dataclass
class ExportSettings:
    checkpoint: str | None = key(
        None,
        "The checkpoint to export: its folder, its name, its step, or best for the one that validated best. If unset, "
        "it is the newest intact one.",
    )


@dataclass
class PlanSettings:
    gpus: int = key(8, "The number of GPUs in the planned job, over all nodes.", least=1)
    nodes: int | None = key(None, "The number of nodes in the planned job. If set, it overrides plan.gpus.", least=1)
    gpus_per_node: int = key(8, "The number of GPUs in each node of the planned job.", least=1)
    tokens: float | None = key(
        None, "The number of tokens in the planned data set. If unset, it is taken from data.path.", above=0
    )
    answer_tokens: int = key(512, "The assumed length, in tokens, of an answer that is yet to be generated.", least=1)
    gpu_hours: float | None = key(
        None, "A budget in GPU-hours. The plan says how many conversations and epochs to spend it on.", above=0
    )
    link_gb_s: float = key(50.0, "The assumed bandwidth between two GPUs of one node, in GB/s.", above=0)
    network_gb_s: float = key(20.0, "The assumed bandwidth between GPUs of two nodes, in GB/s.", above=0)
    disk_gb_s: float = key(3.0, "The assumed speed of the disk that holds stored hidden states, in GB/s.", above=0)
    server_gb_s: float = key(0.7, "The assumed rate at which one vLLM server sends hidden states, in GB/s.", above=0)


@dataclass
class ReportSettings:
    compare: list[str] = key([], "The output folders of other runs, which the report shows beside this run.")


@dataclass
class BenchSettings:
    only: list[str] | None = key(None, "The names of the benchmarks to run. If unset, all that use the GPU are run.")
    repeats: int = key(5, "The number of timed runs for each measurement of a benchmark.", least=1)
