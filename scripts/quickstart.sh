#!/usr/bin/env bash
# Install, then train and evaluate on the bundled data. Arguments are passed to `mchf quickstart`.
set -euo pipefail
root=$(dirname "$0")/..

"$root/scripts/install.sh"
exec "$root/.venv/bin/mchf" quickstart "$@"
