#!/usr/bin/env bash
# Create .venv if it is missing, and install the project with the versions in constraints.txt.
# Usage: install.sh [EXTRA [PIP_OPTION ...]]
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
if [ ! -x .venv/bin/pip ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "mchf-llm requires Python 3.11 or later; set PYTHON to such an interpreter")'
  "$python" -m venv .venv
  echo "Installing mchf-llm in .venv, which takes a few minutes"
fi
.venv/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".${1:+[$1]}" "${@:2}"
