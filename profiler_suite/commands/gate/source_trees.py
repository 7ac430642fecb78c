"""The two source trees of a gate. Nothing is written to the user's checkout or repository."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from profiler_suite.errors import InputError
from profiler_suite.files import named_path
from profiler_suite.measure.protocol import SourceTree


def _git(*args: str, cwd: Path, index: Path | None = None) -> str | None:
    """Run git and return its output, or None if it fails or is not installed."""
    environment = os.environ | ({"GIT_INDEX_FILE": str(index)} if index else {})
    try:
        done = subprocess.run(["git", *args], cwd=cwd, env=environment, capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return os.fsdecode(done.stdout).strip() if done.returncode == 0 else None


@contextlib.contextmanager
def source_trees(base: str) -> Iterator[tuple[SourceTree, SourceTree, str]]:
    """Yield the base's tree, the working tree, and a name for the base."""
    named_path(base, "--base")
    here = Path.cwd().resolve()
    root = Path(_git("rev-parse", "--show-toplevel", cwd=here) or here).resolve()
    commit = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{base}^{{commit}}", cwd=here)
    if os.path.isdir(base):  # noqa: PTH112 (it accepts overlong names)
        if commit:
            raise InputError(f"--base {base} is both a folder and a revision; write ./{base}, or {base}^0")
        folder = Path(base).resolve()
        # The folder stands for the whole repository if it has the current folder's counterpart, else for that alone.
        yield *_pair(folder, root if (folder / here.relative_to(root)).is_dir() else here, here), base
        return
    if not commit:
        raise InputError(
            f"--base {base} is neither a folder nor a git revision here; check it, and in a shallow clone fetch it"
        )
    with tempfile.TemporaryDirectory(prefix="profsuite-base-") as scratch:
        # A private index checks the revision out without registering a worktree; `git archive` may leave files out.
        folder = Path(scratch).resolve() / "tree"
        index = Path(scratch) / "index"
        (folder / here.relative_to(root)).mkdir(parents=True)
        plain = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
        for command in (("read-tree", commit), ("checkout-index", "--all", f"--prefix={folder.as_posix()}/")):
            if _git(*plain, *command, cwd=root, index=index) is None:
                raise InputError(f"git could not check out {base} into {scratch}; check the disk, or give a folder")
        yield *_pair(folder, root, here), base if commit.startswith(base) else f"{base} ({commit[:10]})"


def _pair(base_root: Path, root: Path, here: Path) -> tuple[SourceTree, SourceTree]:
    if base_root == root:  # a tree against itself, which shows the gate's own noise
        return SourceTree(root, None, here), SourceTree(root, None, here)
    return SourceTree(base_root, root, base_root / here.relative_to(root)), SourceTree(root, base_root, here)
