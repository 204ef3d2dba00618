import os
from pathlib import Path

import cases
import command
import pytest


def pytest_report_header():
    return f"warpdecode: {command.PROGRAM}, on {' and '.join(command.devices())}"


@pytest.fixture(scope="session")
def case_folder(tmp_path_factory):
    """Gives a case's folder by name: from WD_CLI_CASES if it is there, and otherwise made now."""
    ready = os.environ.get("WD_CLI_CASES")
    made = tmp_path_factory.mktemp("cases")

    def find(name):
        if ready and (Path(ready) / name).exists():
            return Path(ready) / name
        if not (made / name).exists():
            try:
                cases.make(name, made / name)
            except cases.UnavailableError as error:
                pytest.skip(str(error))
        return made / name

    return find
