#!/usr/bin/env bash
# Train on several nodes, with one torchrun on each. From a directory that all nodes share, with the environment active:
#
#   sbatch scripts/train.sbatch algo=ppo model=qwen7b distributed=fsdp output_dir=runs/ppo
#
# Submit the same command again to resume after the time limit; a preempted job is requeued and resumes automatically.
#SBATCH --job-name=grpo_ext
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# SIGTERM ten minutes before the time limit, which leaves time to save a checkpoint.
#SBATCH --signal=TERM@600
set -euo pipefail

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# The job's id survives a requeue, so even this default directory is resumed.
[[ " $* " == *" output_dir="* ]] || set -- "$@" "output_dir=outputs/slurm-$SLURM_JOB_ID"

# Without --kill-on-bad-exit, the other nodes would wait for a failed one until trainer.ddp_timeout.
srun --kill-on-bad-exit=1 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" \
    --nproc_per_node "${SLURM_GPUS_PER_NODE##*:}" \
    --rdzv_backend c10d \
    --rdzv_id "$SLURM_JOB_ID" \
    --rdzv_endpoint "$head_node:$((20000 + SLURM_JOB_ID % 10000))" \
    --shutdown_timeout 540 \
    -m grpo_ext.train "$@"
