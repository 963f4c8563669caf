#!/usr/bin/env bash
#SBATCH --job-name=conformative
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=12
#SBATCH --mem=96G
#SBATCH --time=04:00:00
#SBATCH --requeue
# Runs the paper's studies on one pair, with no network. A requeued job resumes.
set -euo pipefail
pair=${1:?usage: sbatch deploy/slurm/study.sbatch PAIR CORPUS} corpus=${2:?name the corpus}
source "deploy/pairs/$pair.env"

export HF_HUB_OFFLINE=1 CONFORMATIVE_DEVICE=gpu
# Other users of the node can reach its loopback interface.
VLLM_API_KEY=$(openssl rand -hex 32)
export VLLM_API_KEY

exec conformative run "paper-$pair" --data "$corpus" --out "runs/paper-$pair" \
    --serve="--${PARALLELISM:-data}-parallel-size=$SLURM_GPUS_ON_NODE $SERVE_FLAGS"
