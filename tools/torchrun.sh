#!/usr/bin/env bash
# Usage: tools/torchrun.sh PROCESSES SUBCOMMAND [flags]
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each, as for mmdet's scripts.
set -euo pipefail
rendezvous=(--standalone --local-addr=127.0.0.1)
if [ "${NNODES:-1}" -gt 1 ]; then
    rendezvous=(--nnodes="$NNODES" --node-rank="$NODE_RANK" --master-addr="$MASTER_ADDR" --master-port="${PORT:-29500}")
fi
exec "${PYTHON:-python}" -m torch.distributed.run "${rendezvous[@]}" --nproc-per-node="$1" -m fsdet_ext "${@:2}"
