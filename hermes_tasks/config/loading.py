"""Reading a configuration or a pool file, and saying exactly what is wrong with one."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hermes_tasks.config.profiles import Config, Pool, Section
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.model.text import shorten, suggest

Source = str | os.PathLike[str] | Mapping[str, Any] | None
SectionT = TypeVar("SectionT", bound=Section)
_MERGE = "tag:yaml.org,2002:merge"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for each key's own type to read: YAML would make `off` false and `010` eight."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    problem = f"the key '{key.value}' is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, "tag:yaml.org,2002:null")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def load_config(source: Source) -> Config:
    return _load(Config, source)


def load_pool(source: Source) -> Pool:
    return _load(Pool, source)


def _load(model: type[SectionT], source: Source) -> SectionT:
    if source is None or isinstance(source, Mapping):
        name, data = "the configuration", dict(source or {})
    else:
        name, data = os.fspath(source), _read(Path(source))
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = [f"{name}: {_explain(model, problem)}" for problem in error.errors()]
        raise ConfigError("\n".join(problems)) from None


def _read(path: Path) -> Any:
    try:
        return yaml.load(path.expanduser().read_bytes(), _TextLoader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{path}{line}: {error.problem}.{advice}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: save it as UTF-8 text ({str(error).splitlines()[0]}).") from None
    except RecursionError:
        raise ConfigError(f"{path}: it is nested too deeply.") from None


def _explain(model: type[Section], problem: ErrorDetails) -> str:
    location = [str(part) for part in problem["loc"] if part != "[key]"]
    key = shorten(".".join(location), 200) or "the top level"
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}. {_section_at(model, location[:-1]).advise(location[-1])}"
    if problem["type"] == "literal_error":
        given, valid = str(problem["input"]), re.findall(r"'(\w+)'", problem["msg"])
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
