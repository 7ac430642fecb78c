"""Parsing YAML into plain values, with the line of every key and a bound on what aliases expand to."""

import io
import re
import warnings
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from profiler_suite.declared import FLAG_WORDS
from profiler_suite.errors import ConfigError
from profiler_suite.text import printable, shorten

MAX_CONFIG_BYTES = 1_000_000
_BARE_PATTERN = re.compile(r"(^|[\s\[,])[*!]")  # YAML takes it for an alias or a tag
Place = tuple[str, ...]  # the keys that lead to a value


def parse_yaml(text: str, source: str, place: Place = ()) -> tuple[Any, dict[Place, int]]:
    """Return the values, and the line of each key. `place` is where in a config they belong."""
    try:
        # Only text the user wrote is read here, so ruamel's advice on style is noise.
        with warnings.catch_warnings(action="ignore"):
            yaml = YAML(typ="safe", pure=True)
            root = yaml.compose(text.replace("\xa0", " "))  # as pasted from a page
            if root is None:
                return None, {}
            if _expanded_size(root, {}) > MAX_CONFIG_BYTES:
                raise ConfigError(f"{source} expands past 1 MB through its aliases; use count: for repeated shapes")
            lines: dict[Place, int] = {}
            _visit(root, place, lines, source)
            return _plain(yaml.constructor.construct_document(root)), lines
    except ConfigError:
        raise
    except RecursionError:
        raise ConfigError(f"{source} nests too deeply, or an alias refers to itself; flatten it") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = shorten(printable(str(getattr(error, "problem", None) or error)), 200)
        remedy = "indent with spaces, not tabs" if "'\\t'" in problem else "check the indentation, quotes and brackets"
        if mark and _BARE_PATTERN.search("".join(text.splitlines()[mark.line : mark.line + 1])):
            remedy = 'put a pattern that starts with * or ! in quotes, as in ["*.weight", "!*norm*"]'
        raise ConfigError(f"{source}{f':{mark.line + 1}' if mark else ''}: invalid YAML: {problem}; {remedy}") from None


def _expanded_size(node: Node, known: dict[int, int]) -> int:
    """Count the characters of a node with its aliases written out."""
    if id(node) not in known:
        if isinstance(node, MappingNode):
            size = sum(_expanded_size(part, known) for pair in node.value for part in pair)
        elif isinstance(node, SequenceNode):
            size = sum(_expanded_size(item, known) for item in node.value)
        else:
            size = len(node.value)
        known[id(node)] = size + 1
    return known[id(node)]


def _visit(node: Node, place: Place, lines: dict[Place, int], source: str) -> None:
    """Note the line of each key, refuse duplicates, and retag the bare words among options."""
    if isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            lines[(*place, str(index))] = item.start_mark.line + 1
            _visit(item, (*place, str(index)), lines, source)
    elif isinstance(node, MappingNode):
        first: dict[str, int] = {}
        for key, value in node.value:
            name = str(key.value)
            line = key.start_mark.line + 1
            if name in first:
                raise ConfigError(f"{source}:{line}: duplicate key {name!r}, first set on line {first[name]}; keep one")
            first[name] = lines[(*place, name.lower())] = line
            _visit(value, (*place, name.lower()), lines, source)
    elif "options" in place and isinstance(node, ScalarNode) and not node.style:
        # As text, a bare no, off or None would count as true.
        if re.match(r"\([-+.\d]", node.value):  # between braces, YAML would cut it at the comma
            line = node.start_mark.line + 1
            raise ConfigError(f"{source}:{line}: YAML has no tuples; write a list, as in [0.9, 0.99]")
        if node.value == "None":
            node.tag = "tag:yaml.org,2002:null"
        elif node.value.lower() in FLAG_WORDS:
            node.tag = "tag:yaml.org,2002:bool"


def _plain(value: Any) -> Any:
    """Copy into JSON's types, with no object shared between aliases, so that an override changes one place."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def as_flow(value: Any) -> str:
    """Write plain values as one line of YAML."""
    yaml = YAML(typ="safe", pure=True)
    line = io.StringIO()
    yaml.default_flow_style = True
    yaml.width = MAX_CONFIG_BYTES
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(_plain(value), line)
    return line.getvalue().strip()
