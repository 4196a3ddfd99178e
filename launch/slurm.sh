#!/usr/bin/env bash
# Train under Slurm. Submit the job from the root of the checkout:
#   sbatch --nodes 2 --time 24:00:00 launch/slurm.sh target.name=Qwen/Qwen3-8B data.path=answers.jsonl output_dir=/shared/run
# Five minutes before the time limit the job saves, and puts itself back in the queue.
#SBATCH --job-name=dflash
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
set -uo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export NODES=$SLURM_JOB_NUM_NODES HEAD=$first:$((20000 + SLURM_JOB_ID % 10000)) JOB_ID=$SLURM_JOB_ID
export PYTHON=${PYTHON:-.venv/bin/python}

warned=false
# Without --batch, scancel signals the job's steps and spares this script.
trap 'warned=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

srun --cpu-bind=none launch/nodes.sh "$@" &
step=$!
wait "$step"
status=$?
if $warned; then
  # The trap cut the first wait short. This wait lasts until the checkpoint is written.
  wait "$step"
  status=$?
  # The status is 0 if the run has finished, or if the stop command ended it.
  if ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit "$status"
