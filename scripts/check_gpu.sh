#!/usr/bin/env bash
# Test and benchmark the GPU paths in bfloat16, with no download. Results go to the directory $1.
set -euo pipefail
cd "$(dirname "$0")/.."

output_directory=${1:-runs/gpu-check}
python=${PYTHON:-.venv/bin/python}
mkdir -p "$output_directory"
export HF_HUB_OFFLINE=1

# Without this, every test would be skipped and the check would pass.
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "check_gpu.sh needs a CUDA GPU")'
MCHF_TEST_GPU=1 "$python" -m pytest tests/gpu --numprocesses auto --maxprocesses 8 --quiet -rP --show-capture stdout \
    --junitxml "$output_directory/tests.xml" > "$output_directory/tests.log" || { cat "$output_directory/tests.log"; exit 1; }
tail -n 1 "$output_directory/tests.log"
"$python" scripts/benchmark.py --cases 1b-equal 1b-mixed 8b-equal 8b-mixed --json "$output_directory/benchmark.json" \
    2> "$output_directory/benchmark.log" || { tail -n 40 "$output_directory/benchmark.log"; exit 1; }
