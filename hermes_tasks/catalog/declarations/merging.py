"""Merges a union or intersection of records into one record, because Python has no intersection types."""

from dataclasses import replace

from hermes_tasks.catalog.declarations.reading import Definition
from hermes_tasks.catalog.declarations.shapes import (
    Basic,
    Field,
    Intersection,
    Named,
    Record,
    Shape,
    Union,
    union,
)

MAX_MERGED_FIELDS = 20_000
"""The limit for one tool. Beyond it, a merged record becomes an object with any keys."""


class RecordMerger:
    """Merges the records of one tool, and caches the results."""

    def __init__(self, definitions: dict[str, Definition]) -> None:
        self._definitions = definitions
        self._merged: dict[Shape, Record | None] = {}
        self._fields = 0

    def record(self, shape: Shape) -> Record | None:
        """Return a record that admits every object that `shape` does, or None if it has no records."""
        if shape not in self._merged:
            self._merged[shape] = self._merge(shape)
        return self._merged[shape]

    def _merge(self, shape: Shape) -> Record | None:
        if isinstance(shape, Named):
            return self.record(self._definitions[shape.name].shape)
        if not isinstance(shape, Union | Intersection):
            return shape if isinstance(shape, Record) else None
        records = [it for it in map(self.record, shape.members) if it]
        if len(records) < 2:
            return next(iter(records), None)
        self._fields += sum(len(it.fields) for it in records)
        if self._fields > MAX_MERGED_FIELDS:
            return Record({}, Basic.UNKNOWN)
        versions: dict[str, list[Field]] = {}
        for record in records:
            for name, field in record.fields.items():
                versions.setdefault(name, []).append(field)
        fields = {
            name: _union_field(it, len(records)) if isinstance(shape, Union) else _intersection_field(it)
            for name, it in versions.items()
        }
        others = [it.others for it in records if it.others]
        return Record(fields, union(others) if others else None)


def _union_field(versions: list[Field], records: int) -> Field:
    required = sum(it.required for it in versions) == records
    return replace(_best_documented(versions), shape=union(it.shape for it in versions), required=required)


def _intersection_field(versions: list[Field]) -> Field:
    # A later schema usually narrows an earlier one.
    shape = next((it.shape for it in reversed(versions) if it.shape is not Basic.UNKNOWN), Basic.UNKNOWN)
    return replace(_best_documented(versions), shape=shape, required=any(it.required for it in versions))


def _best_documented(versions: list[Field]) -> Field:
    return max(versions, key=lambda it: (bool(it.description), it.default is not None))
