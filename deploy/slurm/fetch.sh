#!/usr/bin/env bash
# Downloads a pair and the paper's embedder into HF_HOME. Run it where there is a network.
set -euo pipefail
source "deploy/pairs/${1:?usage: deploy/slurm/fetch.sh PAIR}.env"

for model in "$INSTRUCT" "$BASE" jinaai/jina-embeddings-v3-hf; do
    hf download "$model" --exclude 'original/*' --exclude 'consolidated*' --exclude 'onnx/*'
done
