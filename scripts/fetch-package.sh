#!/usr/bin/env bash
# fetch-package.sh NAME: unpacks a library or program that the system lacks into .deps/apt/usr, from the system's own
# packages, or else into .deps/conda, from conda-forge. WD_FETCH_FROM=apt or conda tries only that source.
# shellcheck disable=SC2317 # the from_ functions are called by name
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

name=${1:-}
case $name in
  fmt) debs=(libfmt-dev) specs=(fmt=9.1) ;;
  json) debs=(nlohmann-json3-dev) specs=(nlohmann_json=3.12) ;;
  cli11) debs=(libcli11-dev) specs=(cli11=2) ;;
  gtest) debs=(libgtest-dev libgmock-dev) specs=(gtest=1.14 gmock=1.14) ;;
  sqlite) debs=(libsqlite3-dev) specs=(libsqlite=3) ;;
  curl) debs=(libcurl4-openssl-dev) specs=(libcurl=8) ;;
  bubblewrap) debs=(bubblewrap) specs=(bubblewrap) ;;
  *) die "usage: fetch-package.sh fmt|json|cli11|gtest|sqlite|curl|bubblewrap" ;;
esac

from_apt() {
  have apt-get && have dpkg-deb || return 1
  # The system's package lists may be missing or stale, and only root can refresh them. So keep lists of our own.
  local state=$deps/apt/state
  local options=(-qq -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache" -o "APT::Sandbox::User=$(id -un)")
  rm -rf "$state/debs"
  mkdir -p "$state/lists/partial" "$state/cache" "$state/debs"
  download() { (cd "$state/debs" && apt-get "${options[@]}" download "${debs[@]}"); }
  if ! download 2>/dev/null; then
    apt-get "${options[@]}" update || true # one dead source need not spoil the others
    download || return 1
  fi
  for deb in "$state"/debs/*.deb; do dpkg-deb --extract "$deb" "$deps/apt" || return 1; done
}

from_conda() { conda_install "$deps/conda" "${specs[@]}"; }

lock packages
say "fetching $name into $deps"
for source in ${WD_FETCH_FROM:-apt conda}; do
  "from_$source" && exit 0
done
die "could not fetch $name. Install ${debs[*]} (Debian, Ubuntu), ${specs[*]} (conda-forge) or your system's equivalent."
