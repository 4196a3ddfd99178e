#!/usr/bin/env bash
# Train on this machine. The job listens only on the loopback interface.
#   launch/node.sh target.name=Qwen/Qwen3-8B data.path=answers.jsonl
# The script reads these variables:
#   NPROC         the number of processes (default: one for each GPU)
#   MAX_RESTARTS  how many times torchrun restarts a failed job (default: 0)
#   COMMAND       the command to run: train, capture, regenerate, evaluate or check (default: train)
#   PYTHON        the Python interpreter (default: python3)
set -euo pipefail

read -ra rendezvous <<<"${RENDEZVOUS:---standalone}"

exec "${PYTHON:-python3}" -m dflash_ddp.cli.launcher "${rendezvous[@]}" \
  --nproc_per_node "${NPROC:-gpu}" --max-restarts "${MAX_RESTARTS:-0}" \
  -m "dflash_ddp.${COMMAND:-train}" "$@"
