#!/usr/bin/env bash
# Train on this machine:  launch/node.sh recipe=auto target.name=Qwen/Qwen3-8B data.path=answers.jsonl
#   NPROC         processes (default: one for each GPU)
#   MAX_RESTARTS  times that torchrun starts a failed job again (default: 0)
#   COMMAND       what torchrun starts: train, capture, regenerate or evaluate (default: train)
#   PYTHON        the interpreter (default: python3)
set -euo pipefail

read -ra rendezvous <<<"${RENDEZVOUS:---standalone}"
# Time to finish a step and write a checkpoint after a signal. torch 2.11 ignores this, and allows 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-240}

exec "${PYTHON:-python3}" -m dflash_ddp.cli.launcher "${rendezvous[@]}" \
  --nproc_per_node "${NPROC:-gpu}" --max-restarts "${MAX_RESTARTS:-0}" \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
  -m "dflash_ddp.${COMMAND:-train}" "$@"
