"""Field types and the base model for configuration sections. They accept what a person would write."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hermes_tasks.common.text import suggest
from hermes_tasks.model.address import NAME_PATTERN

DAY = 24 * 3600


def normalize_word(value: object) -> object:
    """Strip and lowercase a string. Return any other value unchanged."""
    return value.strip().lower() if isinstance(value, str) else value


def split_commas(value: object) -> object:
    """Split a comma-separated string into a list. Return any other value unchanged."""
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
    """The base of every configuration model: immutable, with unknown keys refused and empty ones ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        empty = {key for key, value in data.items() if value in (None, "") and key in cls.model_fields}
        # If a key's default is None, an empty value counts as set, so that it can clear a lower layer's.
        cleared = {key: None for key in empty if cls.model_fields[key].default is None}
        return {key: value for key, value in data.items() if key not in empty} | cleared

    @classmethod
    def suggest_key(cls, key: str) -> str:
        """Return advice for the unknown `key`, which may be misspelled or wrongly indented."""
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"It belongs under '{name}'."
        return suggest(key, cls.model_fields)


def default_section(section: type[Section]) -> Any:
    """Return a field that defaults to an empty section.

    The default is not validated, because building a validator for every section slows each start.
    """
    return Field(default_factory=lambda: section.model_construct())


def is_set(value: object) -> bool:
    """Return whether a setting is switched on: neither empty nor a word such as "off", at any depth."""
    if isinstance(value, dict):
        return any(map(is_set, value.values()))
    return bool(value) and normalize_word(value) not in ("false", "off", "no")
