#!/usr/bin/env bash
# make-environment.sh NAME: brings the Python environment .deps/NAME up to date with scripts/requirements/NAME.txt.
# shellcheck source=scripts/common.sh
# shellcheck disable=SC2317 # the create_with_ functions are called by name
source "$(dirname "$0")/common.sh"

name=${1:-}
requirements=$root/scripts/requirements/$name.txt
prefix=$deps/$name
[[ -f $requirements ]] || die "usage: make-environment.sh tools|python|lint|suite"

has_gpu() { nvidia-smi --list-gpus 2>/dev/null | grep -q GPU; }

# PyPI's torch brings gigabytes of CUDA libraries, which a machine with no GPU is spared.
create_with_cpu_torch() {
  local version
  version=$(sed -n 's/^torch==//p' "$requirements")
  [[ -n $version ]] && ! has_gpu && conda_install "$prefix" python=3.12 pip numpy "pytorch-cpu=$version"
}

create_with_venv() {
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' && python3 -m venv "$prefix"
}

create_with_conda() { conda_install "$prefix" python=3.12 pip; }

create() {
  for way in cpu_torch venv conda; do
    rm -rf "$prefix"
    "create_with_$way" && return
  done
  die "could not create $prefix. Install Python 3.10 or later with its venv module, or micromamba."
}

lock "$name"
cmp -s "$requirements" "$prefix/requirements.txt" && [[ -x $prefix/bin/python ]] && exit 0
say "installing $requirements into $prefix"
"$prefix/bin/python" -m pip --version >/dev/null 2>&1 || create
PIP_ROOT_USER_ACTION=ignore "$prefix/bin/python" -m pip install --quiet --disable-pip-version-check -r "$requirements"
cp "$requirements" "$prefix/requirements.txt" # last, so that an install that was cut short is taken up again
