#!/usr/bin/env bash
# Train on this machine, listening on loopback only:  launch/node.sh target.name=Qwen/Qwen3-8B data.path=answers.jsonl
#   NPROC         processes (default: one for each GPU)
#   MAX_RESTARTS  times that torchrun starts a failed job again (default: 0)
#   COMMAND       what torchrun starts: train, capture, regenerate, evaluate or check (default: train)
#   PYTHON        the interpreter (default: python3)
set -euo pipefail

read -ra rendezvous <<<"${RENDEZVOUS:---standalone}"

exec "${PYTHON:-python3}" -m dflash_ddp.cli.launcher "${rendezvous[@]}" \
  --nproc_per_node "${NPROC:-gpu}" --max-restarts "${MAX_RESTARTS:-0}" \
  -m "dflash_ddp.${COMMAND:-train}" "$@"
