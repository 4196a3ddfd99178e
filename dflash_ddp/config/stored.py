"""The migration of a stored run's settings, which leaves every default free to change.

A run stores all keys of the release that began it. A key that came later gets the value below, never its default.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

# Every key that the first release lacked, with the value that does what runs did before it. These never change.
BEFORE_THE_KEY: Mapping[str, Any] = {
    "target.fp8_tolerance": None,
    "target.merged_dir": None,
    "features.url": None,
    "features.path": None,
    "features.precision": "bf16",
    "features.rows_ahead": 4,
    "features.concurrency": 16,
    "features.timeout_s": 120.0,
    "features.retries": 4,
    "features.patience_s": 300.0,
    "features.vllm_args": [],
    "data.weights": None,
    "data.deduplicate": True,
    "data.split_limit": 32,
    "drafter.heads": None,
    "drafter.kv_heads": None,
    "drafter.mlp_size": None,
    "drafter.yarn_factor": None,
    "drafter.yarn_length": None,
    "train.min_steps": 0,
    "train.fit_to_data": [],
    "train.momentum": 0.95,
    "train.initialization": "random",
    "train.anchors": "random",
    "train.lr_steps": None,
    "train.dpace_alpha": 0.5,
    "train.feature_loss": 0.0,
    "train.guard": False,
    "topology.shard_optimizer": True,
    "distributed.idle_s": 1800.0,
    "regenerate.share": None,
    "regenerate.in_train": None,
    "regenerate.engine": "transformers",
    "regenerate.precision": "bf16",
    "regenerate.vllm_args": [],
    "regenerate.vllm_concurrency": 256,
    "evaluate.name": None,
    "evaluate.suites": [],
    "evaluate.suite_dir": None,
    "evaluate.group_by": None,
    "evaluate.drafts": [1, 2, 3, 5, 7, 11, 15],
    "evaluate.decoded": 4,
    "evaluate.variant": None,
    "evaluate.baseline_url": None,
    "evaluate.concurrency": [1, 4, 16],
    "evaluate.requests_per_client": 8,
    "plan.answer_tokens": 512,
    "plan.gpu_hours": None,
    "plan.disk_gb_s": 3.0,
    "plan.server_gb_s": 0.7,
}


def with_later_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored run's values by dotted key, completed with the keys that its release lacked."""
    return deepcopy({**BEFORE_THE_KEY, **stored})
