#!/usr/bin/env bash
# Makes sure of a compiler, CMake and Ninja. The Makefile has .deps/bin on its PATH.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

cmake_is_recent() {
  local version
  version=$(cmake --version 2>/dev/null | sed -n 's/^cmake version //p') || return 1
  printf '%s\n' 3.24 "$version" | sort --version-sort --check=quiet
}

compiler=${CXX:-c++}
have "${compiler%% *}" || die "no C++ compiler was found. Install g++ 12 or later, or set CXX."
if ! cmake_is_recent || ! have ninja; then
  "$root/scripts/make-environment.sh" tools
  # Only these go on the PATH: the environment's python must not hide the user's.
  mkdir -p "$deps/bin"
  for tool in cmake ctest ninja; do ln -sf "../tools/bin/$tool" "$deps/bin/$tool"; done
fi
