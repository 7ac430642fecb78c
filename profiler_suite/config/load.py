"""Finding a config file and turning it, with overrides, into a `Config`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from profiler_suite.config.check import check_config
from profiler_suite.config.overrides import assign
from profiler_suite.config.presets import PRESETS
from profiler_suite.config.schema import Config
from profiler_suite.config.yaml_text import MAX_CONFIG_BYTES, Place, parse_yaml
from profiler_suite.errors import ConfigError, OptionError
from profiler_suite.files import EMPTY
from profiler_suite.live_objects import wrapped
from profiler_suite.preconditioners.options import PRECONDITIONERS
from profiler_suite.text import encodable, suggestion

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the configs inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find_config(name: str | os.PathLike[str]) -> Path:
    if not (text := os.fspath(name)).strip():
        raise ConfigError(f"--config {EMPTY}")
    for folder in (Path(), Path("configs"), BUNDLED):
        for candidate in (folder / text, folder / f"{text}.yaml"):
            if os.path.exists(candidate) and not candidate.is_dir():  # noqa: PTH110 (it accepts overlong names)
                return candidate
    known = {path.name for folder in (Path(), Path("configs"), BUNDLED) for path in folder.glob("*.y*ml")}
    raise ConfigError(f"no config {text!r} here, in ./configs or bundled; {suggestion(Path(text).name, known)}")


@dataclass
class ConfigSource:
    """A config as written. One source gives many configs in a sweep."""

    document: dict[str, Any]
    path: Path | None = None
    lines: dict[Place, int] = field(default_factory=dict)

    @classmethod
    def open(cls, config: str | os.PathLike[str] | Mapping[str, Any]) -> "ConfigSource":
        if isinstance(config, Mapping):
            return cls(wrapped(config))
        if not isinstance(config, str | os.PathLike):
            raise ConfigError(f"a config is a file's path or a mapping, not {type(config).__name__}; put it in one")
        path = find_config(config)
        try:
            with path.open("rb") as file:
                document, lines = parse_yaml(file.read(MAX_CONFIG_BYTES + 1), str(path))
        except OSError as error:
            raise ConfigError(f"cannot read {path}: {error.strerror}; check its permissions") from None
        if not isinstance(document, dict):
            problem = "is empty" if document is None else "is not a mapping of keys to values"
            raise ConfigError(f"{path} {problem}; it needs a workload, as in the file that 'profsuite init' writes")
        return cls(document, path, lines)

    def resolve(
        self, overrides: Mapping[str, Any] | None = None, only: Iterable[str] = (), to_race: bool = False
    ) -> Config:
        """A config to race has its baseline, whatever `only` says, and something to learn."""
        document = wrapped(self.document)
        wanted = {encodable(name).lower() for name in ([only] if isinstance(only, str) else only)}
        unlisted = [*PRECONDITIONERS, *(name for name in PRESETS if name in wanted)]
        for key, value in (overrides or {}).items():
            assign(document, key, wrapped(value), unlisted)
        try:
            config = check_config(document, self.path.stem if self.path else "run", unlisted, to_race)
        except OptionError as error:
            overridden = any(f"{key.lower()}.".startswith(f"{error.key}.") for key in overrides or {})
            raise ConfigError(f"{'command line: ' if overridden else self._place(error.key)}{error}") from None
        config.workload.checkpoint = self._locate(config.workload.checkpoint)
        config.workload.huggingface = self._locate(config.workload.huggingface)
        config.workload.text = self._locate(config.workload.text)
        known = [spec.name.lower() for spec in config.optimizers]
        for name in sorted(wanted.difference(known)):
            raise ConfigError(f"--only {name}: the config has no such optimizer; {suggestion(name, known)}")
        if wanted and to_race:
            wanted.add(config.race.baseline.lower())
        config.optimizers = [spec for spec in config.optimizers if not wanted or spec.name.lower() in wanted]
        return config

    def _place(self, key: str) -> str:
        place = tuple(key.split("."))
        while place and place not in self.lines:
            place = place[:-1]
        return "" if self.path is None else f"{self.path}{f':{self.lines[place]}' if place else ''}: "

    def _locate(self, name: str | None) -> str | None:
        """A relative path is looked for in the current folder, then beside the config."""
        if name and self.path and not Path(name).exists() and (self.path.parent / name).exists():
            return str(self.path.parent / name)
        return name
