"""Which code is the optimizer's own, and which is a library that it calls."""

import functools
import inspect
import sysconfig
from pathlib import Path
from types import CodeType, MethodType
from typing import Any

import torch

from profiler_suite.analysis.events.line_times import file_name_in

_TORCH = Path(torch.__file__).resolve().parent
_TORCH_OPTIM = Path(torch.optim.__file__).resolve().parent
_PROFSUITE = Path(__file__).resolve().parents[2]
_BUILT_INS = _PROFSUITE / "preconditioners"
_WRAPPERS = (
    *(_TORCH_OPTIM / name for name in ("optimizer.py", "lr_scheduler.py")),
    *(_BUILT_INS / name for name in ("scope.py", "threads.py")),
)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


class OptimizerCode:
    """The files of the installed packages, or of the projects, that define an optimizer, or one that it wraps.

    A class that overrides the step of one of torch's calls torch as a library.
    """

    def __init__(self, optimizer: Any, started_in: Path) -> None:
        self._defining = _defining_files(optimizer)
        self._started_in = started_in
        paths = [(started_in / file).resolve() for file in self._defining if not file.startswith("<")]
        self._packages = {_package_of(path) for path in paths}
        self._projects = {_project_of(path) for path in paths if not _installed_in(path)}
        if not all((started_in / file).is_file() for file in self._defining):
            self._projects.add(started_in.resolve())  # a notebook's modules lie beside it
        self.contains = functools.cache(self._contains)

    def _contains(self, file: str) -> bool:
        if file.startswith("<"):
            return file in self._defining or file.startswith("<ipython")
        path = (self._started_in / file).resolve()
        if path in _WRAPPERS or (path.is_relative_to(_PROFSUITE) and path.parent.name != _BUILT_INS.name):
            return False
        if package := _package_of(path):
            return package in self._packages
        return not path.is_relative_to(_STANDARD_LIBRARY) and any(map(path.is_relative_to, self._projects))


def code_of(function: Any) -> CodeType | None:
    """Return the code of the Python function behind any decorators, methods and partial applications."""
    while isinstance(function, functools.partial | MethodType | staticmethod | classmethod):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    inner = inspect.unwrap(function) if inspect.isfunction(function) else None
    return code_of(inner) if inner is not None and inner is not function else getattr(inner, "__code__", None)


def location_in(folder: Path, file: str, line: int) -> str:
    """Return "file:line", with the file relative to the folder if it lies there."""
    return f"{file_name_in(folder, file)}:{line}"


def _defining_files(optimizer: Any) -> set[str]:
    functions = [getattr(type(optimizer), "step", None), optimizer.step]
    for cls in type(optimizer).__mro__:
        if cls.__module__.partition(".")[0] not in ("torch", "abc", "typing"):
            functions += vars(cls).values()
    held = getattr(optimizer, "__dict__", {}).values()
    functions += [type(inner).step for inner in held if isinstance(inner, torch.optim.Optimizer)]
    return {code.co_filename for code in map(code_of, functions) if code and code.co_filename}


@functools.cache
def _is_install_folder(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def _installed_in(path: Path) -> Path | None:
    """Return the top-level package or module that holds a file, if that is installed."""
    return next((top for top in (path, *path.parents) if _is_install_folder(top.parent)), None)


def _package_of(path: Path) -> Path | None:
    """Return a file's installed package. In torch that is its folder, since the rest is a library to an optimizer."""
    if path.is_relative_to(_TORCH):
        return _TORCH_OPTIM if path.is_relative_to(_TORCH_OPTIM) else path.parent
    return _installed_in(path)


def _project_of(path: Path) -> Path:
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file())
