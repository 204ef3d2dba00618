import ctypes
import re
import subprocess
from pathlib import Path

import pytest

import warpdecode as wd
from warpdecode import abi
from warpdecode._headers import Sized

INCLUDE = Path(__file__).parents[2] / "include"


def facts_about_the_headers():
    for struct in Sized.__subclasses__():
        name = "wd" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind in struct._fields_:
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"sizeof((({name}*)0)->{field}) == {ctypes.sizeof(kind)}"
    yield from (f"{name} == {value}" for name, value in abi._declared._constants.items())
    yield f"WD_SCORE_SIGMOID == {abi.Scoring.SIGMOID:d} && WD_E8M0 == {abi.DType.E8M0:d}"
    yield f"WD_DTYPE_DEFAULT == {abi.DType.DEFAULT:d} && WD_MAX_WIDTH == {abi.MAX_WIDTH}"


def test_bindings_agree_with_the_compiler():
    source = [f"#include <warpdecode/{header.name}>" for header in INCLUDE.glob("warpdecode/*.h")]
    source += [f'_Static_assert({fact}, "{fact}");' for fact in facts_about_the_headers()]
    command = ["cc", "-fsyntax-only", f"-I{INCLUDE}", "-xc", "-"]
    result = subprocess.run(command, input="\n".join(source), text=True, capture_output=True, check=False)
    assert result.returncode == 0, result.stderr


def test_the_library_has_every_bound_function():
    assert all(callable(getattr(abi.lib, name)) for name in abi._declared.functions)
    assert re.fullmatch(r"\d+\.\d+\.\d+", wd.__version__)


def test_a_missing_library_says_where_it_looked(monkeypatch, tmp_path):
    monkeypatch.setenv("WD_BUILD_DIR", str(tmp_path))
    with pytest.raises(wd.Error, match=f"{tmp_path}.*WD_BUILD_DIR"):
        abi.library_path()
