"""Prints the packages that the check needs and this Python lacks. Its torch is taken as it is."""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

project = tomllib.loads((Path(__file__).resolve().parent.parent / "pyproject.toml").read_text(encoding="utf-8"))
for requirement in [*project["project"]["dependencies"], "hypothesis", "pytest", "pytest-timeout"]:
    wanted, _, marker = requirement.partition(";")
    try:
        metadata.version(re.split(r"[<>=]", wanted)[0])
    except metadata.PackageNotFoundError:
        if not (marker and sys.version_info >= (3, 14)):
            print(wanted)
