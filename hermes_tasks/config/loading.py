"""Reads configuration files, and reports exactly what is wrong with an invalid one."""

import io
import os
import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from dotenv import dotenv_values
from dotenv.parser import parse_stream
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hermes_tasks.common.text import shorten, suggest
from hermes_tasks.config.fields import Section
from hermes_tasks.model.errors import ConfigError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
FileStamp = tuple[int, int, int] | None
"""A file's inode, size and modification time, or None if it is missing."""
SectionT = TypeVar("SectionT", bound=Section)
_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"
_BLANK: tuple[object, ...] = (None, "", {})


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, for each key's type to parse. YAML would make `off` false and `010` eight."""

    def scan_to_next_token(self) -> None:
        """Accept tabs between tokens. YAML forbids them only as indentation, but PyYAML does everywhere."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            width = next(it for it in count() if self.peek(it) not in " \t")
            if self.allow_simple_key and not self.flow_level and self.peek(width) not in "#\r\n\0":
                return
            self.forward(width)
            super().scan_to_next_token()


class _StrictLoader(_TextLoader):
    """Also refuses two mistakes that YAML accepts: a repeated key, and `{key:value}` without a space."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                # Between braces `a:b` is a key with no value. The rest is not shown, as it may be secret.
                if (
                    node.flow_style
                    and value.tag == _NULL
                    and (stuck := re.match(r"([\w-]+)[:= ]", key.value))
                ):
                    problem = f"write '{stuck[1]}: value', with a space after the colon"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, _NULL)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def file_stamp(path: Path) -> FileStamp:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns


class ConfigReader:
    """Reads files and records a stamp for each, even a missing one, so that changes can be detected."""

    def __init__(self) -> None:
        self.files: dict[Path, FileStamp] = {}

    def yaml(
        self, source: ConfigSource, *, foreign: bool = False, allow_no_keys: bool = False
    ) -> tuple[str, Any]:
        """Return the name of `source` for error messages, and its data.

        A `foreign` file belongs to another program, and may repeat a key. A file with no settings is refused,
        unless it contains `{}` and `allow_no_keys` is set.
        """
        if source is None or isinstance(source, Mapping):
            return "the configuration", dict(source or {})
        if source == "":
            raise ConfigError("The name of a configuration file is empty.")
        path = Path(source)
        content = self._parse(path, _TextLoader if foreign else _StrictLoader)
        # An empty file would silently replace the intended backend, rules or policy with the defaults.
        values = content.values() if isinstance(content, dict) else [content]
        if all(it in _BLANK for it in values) and not (allow_no_keys and content == {}):
            raise ConfigError(f"{path}: it is empty. Write its settings, or do not name it.")
        return str(path), content

    def _parse(self, path: Path, loader: type[_TextLoader]) -> Any:
        data = self._read(path)
        try:
            return yaml.load(data, loader)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
            if "\u00a0".encode() in data:
                advice += " The file has a no-break space: type a plain one."
            raise ConfigError(f"{path}{line}: {error.problem}.{advice}") from None
        except yaml.YAMLError as error:
            raise ConfigError(f"{path}: save it as UTF-8 text ({str(error).splitlines()[0]}).") from None
        except RecursionError:
            raise ConfigError(f"{path}: it is nested too deeply.") from None

    def dotenv(self, path: Path, *, optional: bool = False) -> dict[str, str]:
        if optional and not self.track(path):
            return {}
        try:
            text = self._read(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: save it as UTF-8 text.") from None
        if wrong := next((binding for binding in parse_stream(io.StringIO(text)) if binding.error), None):
            raise ConfigError(f"{path}, line {wrong.original.line}: it must be written as NAME=value.")
        return {
            name: value
            for name, value in dotenv_values(stream=io.StringIO(text)).items()
            if value is not None
        }

    def track(self, path: Path) -> FileStamp:
        """Record and return a file's stamp. The first stamp of each path is kept."""
        path = path.expanduser().absolute()
        return self.files.setdefault(path, file_stamp(path))

    def _read(self, path: Path) -> bytes:
        self.track(path)
        try:
            return path.expanduser().read_bytes()
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}.") from None


def validate(model: type[SectionT], source: str, data: Any, key: str = "") -> SectionT:
    """Validate `data` as `model`, or raise `ConfigError`. `key` is the dotted path of `data` in its file."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [f"{source}: {_describe_error(model, problem, key)}" for problem in error.errors()]
        raise ConfigError("\n".join(problems)) from None


def _describe_error(model: type[Section], problem: ErrorDetails, prefix: str) -> str:
    location = [str(part) for part in problem["loc"] if part != "[key]"]
    key = shorten(".".join([prefix, *location]).strip("."), 200) or "the top level"
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}. {_section_at(model, location[:-1]).suggest_key(location[-1])}"
    if problem["type"] == "literal_error":
        given, valid = str(problem["input"]), re.findall(r"'([\w-]+)'", problem["msg"])
        return f"{key} cannot be '{shorten(given)}'. {suggest(given, valid)}"
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key} must hold keys and values, written as 'key: value'."
    # The value is left out, since it may be a secret.
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {reason}" + ("" if reason.endswith((".", "?")) else ".")


def _section_at(model: Any, location: list[str]) -> type[Section]:
    for part in location:
        fields = getattr(model, "model_fields", None)
        model = get_args(model)[-1] if fields is None else fields[part].annotation
    section: type[Section] = model
    return section
