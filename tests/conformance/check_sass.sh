#!/bin/bash
# Reads the compiled kernels, so it needs no GPU. Each must have machine code and portable PTX. One that may start
# early must not touch global memory before its wait, and has no non-coherent load, since those may move above it.
# The tuned kernels must not spill registers, which would undo their tuning. ptxas cannot be asked to refuse that, since
# its options travel with the PTX, and would make the driver refuse the portable code.
# Usage: check_sass.sh LIBWD_CUDA_ARCHIVE
set -euo pipefail

archive=${1:?usage: check_sass.sh LIBWD_CUDA_ARCHIVE}
PATH=$PATH:/usr/local/cuda/bin
command -v cuobjdump >/dev/null || {
  echo "cuobjdump is not on the PATH; it comes with the CUDA toolkit" >&2
  exit 1
}

# The down and combine kernels read ids and weights early by design: they always follow a kernel of ours that has already waited.
# ptxas 13.0 can give a copy with a cache policy a uniform offset too; it then reads "desc[UR1]", and is illegal.
cuobjdump --dump-ptx --dump-sass "$archive" | awk '
  /\.entry / { name = $0; sub(/.*\.entry /, "", name); sub(/\(.*/, "", name); portable[name] = 1 }
  /^ptxasOptions = .*[^ ]/ { report("the portable PTX", "carries options for the driver: " $0) }
  /Function :/ { kernel = $3; native[kernel] = 1 }
  / ACQBULK/ { waits[kernel] = 1 }
  / LDG[.A-Z0-9]*\.CONSTANT/ { fault[kernel] = "has a non-coherent load" }
  / (LDG|LDGSTS|LD)[. ]/ && !(kernel in waits) && kernel !~ /(tile|direct|burst)_down|combine_pairs/ { fault[kernel] = "loads before its wait" }
  / (STL|LDL)[. ]/ && kernel ~ /(tile|direct)_(gate_up|down)|(ring|grouped)_experts/ { fault[kernel] = "spills registers" }
  / LDGSTS.*desc\[UR[0-9]*[13579]\]/ { fault[kernel] = "has an illegal copy" }
  / (STG|ST|ATOMG|RED|REDG)[. ]/ && !(kernel in waits) { fault[kernel] = "stores before its wait" }
  function report(which, what) { print which ": " what; failed = 1 }
  END {
    for (kernel in native) if (!(kernel in portable)) report(kernel, "has no PTX")
    for (kernel in portable) if (!(kernel in native)) report(kernel, "has no machine code")
    for (kernel in waits) { ++checked; if (kernel in fault) report(kernel, fault[kernel]) }
    if (!checked) report("the archive", "has no kernel that waits")
    if (!failed) print checked " kernels are legal, and wait before they touch memory"
    exit failed
  }'
