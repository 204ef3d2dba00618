"""The warpforge program, which does the judging and building."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from . import Error

_PACKAGE = Path(__file__).parent


def program() -> Path:
    """The wheel's own, or in a checkout the one under WD_BUILD_DIR (default: build/)."""
    if (bundled := _PACKAGE / "bin/warpforge").exists():
        return bundled
    built = Path(os.environ.get("WD_BUILD_DIR") or _PACKAGE.parents[1] / "build") / "warpforge"
    if not built.exists():
        raise Error(f"there is no {built}: run `make`, or install a wheel that was built with WD_FORGE on")
    return built


def call(*arguments: str | Path) -> None:
    # What it builds is loaded into this Python, whichever one the judge used.
    environment = os.environ | {"WARPFORGE_PYTHON": sys.executable}
    done = subprocess.run([program(), *arguments], env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise Error(done.stderr.strip().removeprefix("warpforge: ") or f"warpforge ended with {done.returncode}")


def main() -> None:
    """The installed command. References run in the Python that it was installed into."""
    if not os.environ.get("WARPFORGE_PYTHON"):
        os.environ["WARPFORGE_PYTHON"] = sys.executable
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(program(), ["warpforge", *sys.argv[1:]])
    except Error as error:
        sys.exit(f"warpforge: {error}")
