#!/usr/bin/env bash
# Print how many GPUs a job may use on this machine.
if ! nvidia-smi -L >/dev/null 2>&1 || [[ ${CUDA_VISIBLE_DEVICES-all} =~ ^(-1)?$ ]]; then
  echo 0
elif [[ -n ${CUDA_VISIBLE_DEVICES-} ]]; then
  tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c .
else
  nvidia-smi -L | grep -c ^GPU
fi
