#!/usr/bin/env bash
# Train with vLLM running the target. Its servers take the GPUs that target ranks would have, and end with the job.
#   launch/vllm.sh target.name=Qwen/Qwen3-32B-AWQ data.path=answers.jsonl
# The script reads these variables, besides those of node.sh:
#   NPROC    how many of this machine's GPUs to use, for servers and drafter ranks together (default: all)
#   COMMAND  the command to run: train, capture or evaluate (default: train)
# With NODES and HEAD it runs on several machines, as nodes.sh does. Each node then has its own servers, and
# topology.drafters still counts the drafter ranks of all nodes.
set -euo pipefail

NODE_SCRIPT="$(dirname "$0")/node${NODES:+s}.sh" exec "${PYTHON:-python3}" -m dflash_ddp.cli.vllm_launcher "$@"
