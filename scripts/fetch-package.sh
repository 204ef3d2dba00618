#!/usr/bin/env bash
# fetch-package.sh NAME: unpacks a library or program that the system lacks into .deps/apt/usr, from the system's own
# packages, or else into .deps/conda, from conda-forge. WD_FETCH_FROM=apt or conda tries only that source.
# shellcheck disable=SC2317 # the from_ functions are called by name
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

name=${1:-}
case $name in
  fmt) debs=(libfmt-dev) specs=(fmt=9.1) ;;
  fmt-source) WD_FETCH_FROM=fmt_source debs=(libfmt-dev) specs=(fmt=9.1) ;;
  json) debs=(nlohmann-json3-dev) specs=(nlohmann_json=3.12) ;;
  rapidjson) debs=(rapidjson-dev) specs=(rapidjson=1.1) ;;
  cli11) debs=(libcli11-dev) specs=(cli11=2) ;;
  gtest) debs=(libgtest-dev libgmock-dev) specs=(gtest=1.14 gmock=1.14) ;;
  sqlite) debs=(libsqlite3-dev) specs=(libsqlite=3) ;;
  curl) debs=(libcurl4-openssl-dev) specs=(libcurl=8) ;;
  crypto) debs=(libssl-dev) specs=(openssl=3) ;;
  seccomp) debs=(libseccomp-dev) specs=(libseccomp) ;;
  mustache) debs=(libkainjow-mustache-dev) specs=() WD_FETCH_FROM=apt ;;
  bubblewrap) debs=(bubblewrap) specs=(bubblewrap) ;;
  *) die "usage: fetch-package.sh fmt|fmt-source|json|rapidjson|cli11|gtest|sqlite|curl|crypto|seccomp|mustache|bubblewrap" ;;
esac

# The system's package lists may be missing or stale, and only root can refresh them. So keep lists of our own, in the
# folder given. Sets state and options.
prepare_apt() {
  have apt-get && have dpkg-deb || return 1
  state=$deps/apt/$1
  options=(-qq -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache" -o "APT::Sandbox::User=$(id -un)")
  rm -rf "$state/debs"
  mkdir -p "$state/lists/partial" "$state/cache" "$state/debs"
}

from_apt() {
  prepare_apt state || return 1
  download() { (cd "$state/debs" && apt-get "${options[@]}" download "${debs[@]}"); }
  if ! download 2>/dev/null; then
    apt-get "${options[@]}" update || true # one dead source need not spoil the others
    download || return 1
  fi
  for deb in "$state"/debs/*.deb; do dpkg-deb --extract "$deb" "$deps/apt" || return 1; done
}

# Few systems list source archives, so they are asked for wherever the release's binary packages come from.
from_fmt_source() {
  prepare_apt source-state || return 1
  # shellcheck disable=SC1091,SC2016 # apt fills in the fields
  apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
    "Release: $(source /etc/os-release && echo "${VERSION_CODENAME:-}")" | sort -u >"$state/sources.list"
  options+=(-o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-)
  apt-get "${options[@]}" update || true
  (cd "$state/debs" && apt-get "${options[@]}" source --download-only --tar-only fmtlib >/dev/null) || return 1
  mkdir -p "$deps/apt/usr"
  tar -xf "$state"/debs/fmtlib_*.orig.tar.* -C "$deps/apt/usr" --no-same-owner --strip-components=1 \
    --wildcards --no-wildcards-match-slash '*/include' '*/src'
}

from_conda() { conda_install "$deps/conda" "${specs[@]}"; }

lock packages
say "fetching $name into $deps"
for source in ${WD_FETCH_FROM:-apt conda}; do
  "from_$source" && exit 0
done
die "could not fetch $name. Install ${debs[*]} (Debian, Ubuntu)${specs[*]:+, ${specs[*]} (conda-forge)} or your system's equivalent."
