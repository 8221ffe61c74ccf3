#!/usr/bin/env bash
# Usage: tools/dist_train.sh CONFIG PROCESSES [flags of train.py]
set -euo pipefail
exec "$(dirname "$0")/torchrun.sh" "${2:?usage: dist_train.sh CONFIG PROCESSES [flags]}" train "$1" "${@:3}"
