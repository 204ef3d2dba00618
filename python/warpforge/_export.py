"""export(): winners as solution.json files that keep to SOL-ExecBench's schema, without warpforge's additions."""

import json
from pathlib import Path

from . import Error, _command, _run
from ._abi import DTYPE_NAMES
from ._run import Files, Json

_BINDING = "warpforge_binding.cpp"
# What the judge adds to a solution's own flags. NVIDIA's evaluator adds the architecture.
_CPU_FLAGS = ["-std=c++20", "-O3", "-march=native", "-fopenmp"]
_CUDA_FLAGS = ["-std=c++20", "-O3", "--expt-relaxed-constexpr"]
# torch's builder defines these, and the judge does not.
_HALF_MACROS = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")


def _binding(files: Files, function: str, on_gpu: bool) -> list[Json]:
    tensors = [tensor for side in ("inputs", "outputs") for tensor in files.definition[side].values()]
    macros = {
        "WF_ENTRY": function,
        "WF_ON_GPU": int(on_gpu),
        "WF_INPUT_COUNT": len(files.definition["inputs"]),
        "WF_DTYPES": ", ".join(str(DTYPE_NAMES.index(tensor["dtype"])) for tensor in tensors),
    }
    prelude = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    header = _command.program().resolve().with_name("warpforge-runtime") / "warpforge.h"
    return [
        {"path": _BINDING, "content": prelude + Path(__file__).with_name("binding.cpp").read_text()},
        {"path": header.name, "content": header.read_text()},
    ]


def _portable(files: Files) -> Json:
    spec, sources = dict(files.solution["spec"]), [source for source in files.solution["sources"] if source["content"]]
    binding, languages = spec.get("binding"), spec["languages"]
    if binding == "tvm-ffi" or "tilelang" in languages or (binding and "cute_dsl" in languages):
        raise Error(f"{files.name}: SOL-ExecBench cannot build {languages[0]} with the binding {binding or 'python'}")
    on_gpu = languages != ["cpp"]
    spec["languages"] = list(dict.fromkeys("cuda_cpp" if language == "cpp" else language for language in languages))
    spec["target_hardware"] = ["B200", "LOCAL"] if "B200" in spec["target_hardware"] else ["LOCAL"]
    if binding:
        options = spec["compile_options"]
        spec["compile_options"] = {
            "cflags": [*(["-std=c++20"] if on_gpu else _CPU_FLAGS), *options["cflags"]],
            "cuda_cflags": [*_CUDA_FLAGS, *(f"-U__CUDA_NO_{name}__" for name in _HALF_MACROS), *options["cuda_cflags"]],
            "ld_flags": list(dict.fromkeys([*options["ld_flags"], "-lcuda" if on_gpu else "-fopenmp"])),
        }
    if binding == "c":
        added = _binding(files, spec["entry_point"].rsplit("::", 1)[1], on_gpu)
        sources = [source for source in sources if source["path"] != "warpforge.h"] + added
        spec |= {"binding": "torch", "entry_point": f"{_BINDING}::run", "destination_passing_style": True}
    return files.solution | {"spec": spec, "sources": sources}


def export(run: _run.Folder, problem: str, out: _run.Folder) -> None:
    """Writes the winner of `problem` to `out`, a new file."""
    if not problem:
        raise Error("name a problem; `warpforge status` lists them")
    (files,) = _run.winners(run, f"--problem={problem}", "--sources-only")
    text = json.dumps(_portable(files), indent=2) + "\n"
    try:
        with Path(out).open("x") as file:
            file.write(text)
    except FileExistsError:
        raise Error(f"{out}: it exists already; choose a new file") from None
