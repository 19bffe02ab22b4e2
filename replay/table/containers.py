"""Looking through the containers in which a `query(sim)` may return its tables."""

import dataclasses
from collections.abc import Iterator, Mapping, ValuesView
from types import SimpleNamespace
from typing import Any


def members_of(value: Any) -> Mapping[Any, Any]:
    """By name, key or position. Anything but a container has none."""
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    if isinstance(value, list | tuple | ValuesView):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def walk(value: object, *containers: int) -> Iterator[Any]:
    """A value and its members at any depth. `containers` are the ids of those that it is in, since they may loop."""
    if id(value) not in containers:
        yield value
        for member in members_of(value).values():
            yield from walk(member, id(value), *containers)
