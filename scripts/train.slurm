#!/usr/bin/env bash
#SBATCH --job-name=mchf
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# From the repository root: sbatch scripts/train.slurm --config recipes/tulu-3-8b-8gpu/mchf.yaml
# A preempted job resumes when it is requeued. This script has not been run on a cluster.
set -euo pipefail
source .venv/bin/activate

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# SLURM_NODEID is set per task, so a shell on each node must expand it.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
  --config_file recipes/accelerate_configs/multi_node.yaml \
  --num_machines "$SLURM_NNODES" \
  --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
  --main_process_ip "$first_node" \
  scripts/train.py "$@"
