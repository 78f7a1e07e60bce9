"""The kinds of value in a configuration, each read the way its author meant it."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hermes_tasks.common.text import suggest
from hermes_tasks.model.address import NAME_PATTERN

DAY = 24 * 3600


def normalize_word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _reject_broker_variable(name: str) -> str:
    if name.upper().startswith(("HERMES_TASKS_", "CELERY_")):
        raise ValueError(f"{name} is the worker's own, and cannot be passed to commands")
    return name


AsWord = BeforeValidator(normalize_word)
AsList = BeforeValidator(split_commas)
AsNumber = BeforeValidator(_reject_bool)
Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
Count = Annotated[int, AsNumber, Field(gt=0)]
Amount = Annotated[int, AsNumber, Field(ge=0)]
Seconds = Annotated[float, AsNumber, Field(gt=0, le=DAY / 2)]
LongSeconds = Annotated[float, AsNumber, Field(gt=0, le=3650 * DAY)]
Size = Annotated[Count, Field(ge=100, le=4 * 1024 * 1024)]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$"), AfterValidator(_reject_broker_variable)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        empty = {key for key, value in data.items() if value in (None, "") and key in cls.model_fields}
        # Where the default is "none", saying so is a setting: it can take away what a lower layer has set.
        cleared = {key: None for key in empty if cls.model_fields[key].default is None}
        return {key: value for key, value in data.items() if key not in empty} | cleared

    @classmethod
    def suggest_key(cls, key: str) -> str:
        """What to write instead of the unknown `key`, which may be a known one that is indented wrongly."""
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"It belongs under '{name}'."
        return suggest(key, cls.model_fields)


def default_section(section: type[Section]) -> Any:
    """A section's default. It is not validated, since building a validator for each slows every start."""
    return Field(default_factory=lambda: section.model_construct())


def is_set(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(is_set, value.values()))
    return bool(value) and normalize_word(value) not in ("false", "off", "no")
