#!/bin/bash
# Several nodes: sbatch launch/slurm.sh recipes/sft.yaml [overrides]
# A job that is queued again resumes from its last checkpoint.
#SBATCH --job-name=tuning-data
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export FIRST_NODE

# The quotes keep SLURM_NODEID for each node to expand.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch \
  --config_file "${ACCELERATE_CONFIG:-launch/multi_gpu.yaml}" \
  --num_machines "$SLURM_NNODES" \
  --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --machine_rank "$SLURM_NODEID" \
  --main_process_ip "$FIRST_NODE" \
  --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
  -m tuning_data train "$@" training.resume_from_checkpoint=true' _ "$@"
