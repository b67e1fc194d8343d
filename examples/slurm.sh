#!/bin/bash
# A batch job on two hosts of eight GPUs: tensor-parallel inside each, a pipeline across them.
#   sbatch examples/slurm.sh CHECKPOINT prompts.jsonl completions.jsonl
# A job that is requeued or submitted again resumes where it stopped.
#SBATCH --job-name=gpt3dist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

master=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))

# SLURM_NODEID differs on each host, so the shell that srun starts there expands it.
srun --kill-on-bad-exit bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=8 \
    --master-addr="$master" --master-port="$port" \
    -m gpt3dist batch "$2" -o "$3" --model "$1" --tp 8 --pp "$SLURM_JOB_NUM_NODES"
