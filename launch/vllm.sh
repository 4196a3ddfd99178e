#!/usr/bin/env bash
# Train with vLLM as the target. Servers take the GPUs that target ranks would, and end with the job:
#   launch/vllm.sh target.name=Qwen/Qwen3-32B-AWQ data.path=answers.jsonl
#   NPROC    GPUs of this machine to use, for servers and drafters together (default: all)
#   COMMAND  train, capture or evaluate (default: train)
# It takes the variables of node.sh too, and with NODES and HEAD those of nodes.sh: each node then has its own servers.
# topology.drafters still counts the drafters of all nodes.
set -euo pipefail

NODE_SCRIPT="$(dirname "$0")/node${NODES:+s}.sh" exec "${PYTHON:-python3}" -m dflash_ddp.cli.with_servers "$@"
