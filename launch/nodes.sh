#!/usr/bin/env bash
# Train on several machines. Run the same line on each machine, with an output_dir that all of them share:
#   NODES=2 HEAD=first-host:29400 launch/nodes.sh target.name=Qwen/Qwen3-8B data.path=answers.jsonl output_dir=/shared/run
# The script also reads the variables of node.sh. It restarts a failed job three times unless MAX_RESTARTS says otherwise.
# A node waits WAIT_S seconds for the other nodes (default: 1800).
set -euo pipefail

export RENDEZVOUS="--nnodes ${NODES:?set NODES to the number of machines} --rdzv-backend c10d \
--rdzv-endpoint ${HEAD:?set HEAD to host:port of one machine} --rdzv-id ${JOB_ID:-dflash}"
export MAX_RESTARTS=${MAX_RESTARTS:-3}

exec "$(dirname "$0")/node.sh" "$@"
