#!/bin/bash
# Runs compute-sanitizer's four tools side by side on the conformance suite's sanitizer cases.
# Usage: sanitize.sh CONFORMANCE_TEST [GTEST_FILTER]
set -euo pipefail

program=${1:?usage: sanitize.sh CONFORMANCE_TEST [GTEST_FILTER]}
filter=${2:-'Sanitizer*gpu_scalar:Sanitizer*gpu_tile:Sanitizer*gpu_direct:Sanitizer.WholeSteps*gpu_ring:Sanitizer.WholeSteps/mxfp4_gpu_cramped:Sanitizer.Metadata*gpu_ring:Sanitizer*gpu_grouped:Sanitizer*/fp8_gpu_striped:SanitizerOnce*gpu_odd'}
sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) || {
  echo "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit" >&2
  exit 1
}
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

declare -A jobs
for tool in memcheck racecheck synccheck initcheck; do
  "$sanitizer" --tool "$tool" --error-exitcode 1 --print-limit 3 --show-backtrace device \
    "$program" --gtest_brief=1 --gtest_filter="$filter" >"$logs/$tool" 2>&1 &
  jobs[$tool]=$!
done

status=0
for tool in "${!jobs[@]}"; do
  # Without a GPU the filter matches nothing, and that is no pass.
  if wait "${jobs[$tool]}" && grep -q '^\[  PASSED  \] [1-9]' "$logs/$tool"; then
    echo "$tool: clean. $(grep -o '[0-9]* tests from.*' "$logs/$tool")"
  else
    echo "$tool: FAILED"
    head -n 30 "$logs/$tool"
    tail -n 3 "$logs/$tool"
    status=1
  fi
done
exit "$status"
