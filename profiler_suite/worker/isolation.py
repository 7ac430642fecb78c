"""Where a worker's code comes from. For `gate`, it is made to come from one source tree, and that is checked."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from profiler_suite.measure.protocol import SourceTree, WrongTree

_BUILT_INS = "profiler_suite.preconditioners"
_WRITTEN_BY_TORCH = ("torch._inductor.runtime.compile_tasks.", "_remote_module_")


def _side(path: str | Path, tree: SourceTree) -> Path | None:
    """Return the tree that holds a path. One may lie inside the other, and an environment inside either."""
    resolved = Path(path).resolve()
    environments = [Path(folder).resolve() for folder in (sys.prefix, sys.base_prefix, site.getusersitepackages())]
    holders = [
        folder for folder in (*environments, tree.root, tree.other) if folder and resolved.is_relative_to(folder)
    ]
    innermost = max(holders, key=lambda folder: len(folder.parts), default=None)
    return innermost if innermost in (tree.root, tree.other) else None


def _is_foreign(path: str, tree: SourceTree) -> bool:
    return tree.other is not None and _side(path, tree) == tree.other


def _counterpart(path: str, tree: SourceTree) -> Path:
    """Map a path in the other tree to the same path in this one, and leave any other as it is."""
    if tree.other is None or not _is_foreign(path, tree):
        return Path(path)
    return tree.root / Path(path).resolve().relative_to(tree.other)


class _Redirect:
    """Sends imports to this tree, since an editable install's own import hook points at the user's checkout."""

    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.startswith("profiler_suite."):
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or not spec.has_location or not spec.origin or not _is_foreign(spec.origin, self._tree):
            return spec
        counterpart = _counterpart(spec.origin, self._tree)
        if not counterpart.is_file():
            raise ModuleNotFoundError(f"No module named {name!r} in {self._tree.root}", name=name)
        return importlib.util.spec_from_file_location(name, counterpart)


def enter(tree: SourceTree) -> None:
    """Make this process import users' code from the tree, and work in it."""
    sys.dont_write_bytecode = True  # the user's checkout is not ours to write to
    os.chdir(tree.folder)
    first = [folder for folder in (tree.folder, tree.root, tree.folder / "src", tree.root / "src") if folder.is_dir()]
    sys.path[:] = [*map(str, first), *(str(_counterpart(entry, tree)) for entry in sys.path if entry)]
    sys.meta_path.insert(0, _Redirect(tree))
    if (tree.root / "profiler_suite/preconditioners").is_dir():
        # The tree is profsuite itself. Its preconditioners are the subject; the measuring code stays the same.
        sys.modules["profiler_suite"].__path__.insert(0, str(tree.root / "profiler_suite"))
        for name in [name for name in sys.modules if name.startswith(_BUILT_INS)]:
            del sys.modules[name]


def _imported() -> dict[str, str]:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: file for name, file in files.items() if isinstance(file, str) and os.path.isabs(file)}  # noqa: PTH117


def module_files() -> list[str]:
    """List the imported files, except those that torch writes and the standard library, which has a version."""
    standard = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
    return [
        file
        for name, file in _imported().items()
        if not (name.partition(".")[0] in sys.stdlib_module_names and file.startswith(standard))
        and not name.startswith(_WRITTEN_BY_TORCH)
        and "torchinductor_" not in file
    ]


def check_imports(tree: SourceTree) -> list[str]:
    """Return the files imported from the tree. Raise `WrongTree` if any came from the other tree."""
    files = []
    for name, file in _imported().items():
        is_harness = name.partition(".")[0] == "profiler_suite" and not name.startswith(_BUILT_INS)
        if is_harness or "site-packages" in file:
            continue
        if _is_foreign(file, tree) and name.partition(".")[0] != "profiler_suite":
            raise WrongTree(f"{name} was imported from the wrong side, {file}; remove what puts it on sys.path")
        if _side(file, tree) == tree.root:
            files.append(Path(file).resolve().relative_to(tree.root).as_posix())
    return sorted(files)
