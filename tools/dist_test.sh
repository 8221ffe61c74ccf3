#!/usr/bin/env bash
# Usage: tools/dist_test.sh CONFIG CHECKPOINT PROCESSES [flags of test.py]
set -euo pipefail
exec "$(dirname "$0")/torchrun.sh" "${3:?usage: dist_test.sh CONFIG CHECKPOINT PROCESSES [flags]}" test "$1" "$2" "${@:4}"
