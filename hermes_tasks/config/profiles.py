"""The keys of the configuration file and of a pool file."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hermes_tasks.model.address import NAME_PATTERN
from hermes_tasks.model.errors import ConfigError
from hermes_tasks.model.text import suggest
from hermes_tasks.model.toolsets import TOOLSETS

DAY = 24 * 3600


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _switch(value: object) -> object:
    return "off" if _word(value) in (False, "false", "no") else _word(value)


def _listed(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _not_a_broker_variable(name: str) -> str:
    if name.upper().startswith(("HERMES_TASKS_", "CELERY_")):
        raise ValueError(f"{name} is the worker's own, and cannot be passed to commands")
    return name


def _known_toolset(name: str) -> str:
    if name not in TOOLSETS:
        raise ValueError(f"there is no toolset {name!r}. {suggest(name, TOOLSETS)}")
    return name


Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Toolset = Annotated[str, BeforeValidator(_word), AfterValidator(_known_toolset)]
Count = Annotated[int, BeforeValidator(_number), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(_number), Field(gt=0, le=DAY / 2)]
Size = Annotated[Count, Field(ge=100, le=4 * 1024 * 1024)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$"), AfterValidator(_not_a_broker_variable)]
Backend = Annotated[
    Literal["local", "docker", "ssh", "singularity", "modal", "daytona"], BeforeValidator(_word)
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}

    @classmethod
    def advise(cls, key: str) -> str:
        """What to write instead of the unknown `key`, which may be a known one that is indented wrongly."""
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"It belongs under '{name}'."
        return suggest(key, cls.model_fields)


class Terminal(Section):
    backend: Backend = "local"
    cwd: str | None = None
    timeout: Seconds = 180
    max_foreground_timeout: Seconds = 600
    lifetime_seconds: Seconds = 300
    daemon_term_grace_seconds: Annotated[float, Field(ge=0, le=60)] = 2
    env_passthrough: Annotated[list[Variable], BeforeValidator(_listed)] = []
    python: str | None = None


class CodeExecution(Section):
    timeout: Seconds = 300
    max_tool_calls: Annotated[int, BeforeValidator(_number), Field(ge=0, le=10_000)] = 50
    mode: Annotated[Literal["project"], BeforeValidator(_word)] = "project"
    helpers: Annotated[Literal["all", "scoped"], BeforeValidator(_word)] = "all"


class ToolOutput(Section):
    max_bytes: Size = 50_000
    max_lines: Count = 2000
    max_line_length: Count = 2000


class Approvals(Section):
    mode: Annotated[Literal["manual", "smart", "off"], BeforeValidator(_switch)] = "manual"
    timeout: Seconds = 60


class Profile(Section):
    toolsets: Annotated[list[Toolset], BeforeValidator(_listed)] | None = None
    terminal: Terminal = Field(default_factory=Terminal)
    code_execution: CodeExecution = Field(default_factory=CodeExecution)
    tool_output: ToolOutput = Field(default_factory=ToolOutput)
    file_read_max_chars: Size = 100_000
    approvals: Approvals = Field(default_factory=Approvals)


class Config(Section):
    profiles: dict[Name, Profile] = Field(default_factory=lambda: {"default": Profile()}, min_length=1)

    @classmethod
    def advise(cls, key: str) -> str:
        if key in Profile.model_fields:
            return "It belongs in a profile: put it under 'profiles:' and 'default:'."
        return super().advise(key)


class Pool(Section):
    backends: Annotated[list[Backend], BeforeValidator(_listed)] | None = None
    profiles: Annotated[list[Name], BeforeValidator(_listed)] | None = None
    concurrency: Annotated[Count, Field(le=1024)] = 64

    def select(self, config: Config) -> dict[str, Profile]:
        """The profiles that its workers serve."""
        for name in self.profiles or []:
            if name not in config.profiles:
                advice = suggest(name, config.profiles)
                raise ConfigError(f"The pool names the profile '{name}', which is not configured. {advice}")
        served = {
            name: profile
            for name, profile in config.profiles.items()
            if (self.profiles is None or name in self.profiles)
            and (self.backends is None or profile.terminal.backend in self.backends)
        }
        if not served:
            raise ConfigError("The pool's backends and profiles match no profile in the configuration.")
        return served
