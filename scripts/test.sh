#!/usr/bin/env bash
# Install, lint, type-check and test. Arguments are passed to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

# The tests import a fraction of the installed modules, so bytecode is cached on import instead of on installation.
unset PYTHONDONTWRITEBYTECODE
scripts/install.sh test --no-compile
.venv/bin/ruff check .
.venv/bin/ruff format --check .

# These checks use one core, so they run concurrently with pytest. Their output follows pytest's.
log_file=$(mktemp)
trap 'rm -f "$log_file"' EXIT
{ .venv/bin/lint-imports --no-cache --no-logo && .venv/bin/mypy; } >"$log_file" 2>&1 &
checks_pid=$!

exit_status=0
.venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@" || exit_status=$?
wait "$checks_pid" || exit_status=$?
cat "$log_file"
exit "$exit_status"
