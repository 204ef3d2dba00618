import ctypes
import re
import subprocess
from pathlib import Path

import pytest

import warpdecode as wd
from warpdecode import abi

INCLUDE = Path(__file__).parents[2] / "include"
ENUM_PREFIXES = {
    abi.DType: "WD_",
    abi.Activation: "WD_",
    abi.Scoring: "WD_SCORE_",
    abi.GroupScore: "WD_GROUP_",
    abi.Device: "WD_DEVICE_",
    abi.Kernel: "WD_KERNEL_",
}


def facts_about_the_headers():
    for struct in abi._Sized.__subclasses__():
        name = "wd" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind in struct._fields_:
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"sizeof((({name}*)0)->{field}) == {ctypes.sizeof(kind)}"
    for enum, prefix in ENUM_PREFIXES.items():
        yield from (f"{prefix}{member.name} == {member.value}" for member in enum if member.name != "DEFAULT")
    yield f"WD_MAX_EXPERTS == {abi.MAX_EXPERTS} && WD_MAX_TOP_K == {abi.MAX_TOP_K}"


def test_bindings_agree_with_the_headers():
    source = [f"#include <warpdecode/{header}.h>" for header in ("quantize", "checkpoint")]
    source += [f'_Static_assert({fact}, "{fact}");' for fact in facts_about_the_headers()]
    command = ["cc", "-fsyntax-only", f"-I{INCLUDE}", "-xc", "-"]
    result = subprocess.run(command, input="\n".join(source), text=True, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr


def test_the_library_has_every_bound_function():
    assert all(callable(getattr(abi.lib, name)) for name in abi._PROTOTYPES)
    assert re.fullmatch(r"\d+\.\d+\.\d+", wd.__version__)


def test_a_missing_library_says_where_it_looked(monkeypatch, tmp_path):
    monkeypatch.setenv("WD_BUILD_DIR", str(tmp_path))
    with pytest.raises(wd.Error, match=f"{tmp_path}.*WD_BUILD_DIR"):
        abi.library_path()
