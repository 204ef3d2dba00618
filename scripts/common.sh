# shellcheck shell=bash
# Shared by the scripts that fill .deps/. They need no root, and no network once they have succeeded.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
deps=${WD_DEPS:-$root/.deps}

say() { echo "warpdecode: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# Two builds may want the same thing at once. The lock is held until the script ends.
lock() {
  mkdir -p "$deps"
  exec 9>"$deps/.$1.lock"
  flock 9
}

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

# conda_install PREFIX SPEC...
conda_install() {
  local prefix=$1 client verb=create
  shift
  client=$(conda_client) || return 1
  [[ ! -d $prefix/conda-meta ]] || verb=install
  "$client" "$verb" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}
