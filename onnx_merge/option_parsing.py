"""Parses the options that hold several numbers, from the command's strings or from the library's Python values.

A malformed value raises TypeError, ValueError or OverflowError, unless the function knows the option's name.
"""

import operator
from collections.abc import Callable, Mapping, Set
from numbers import Real
from typing import Any

from .errors import UsageError


def parse_numbers[T](value: Any, convert: Callable[[Any], T]) -> tuple[T, ...]:
    """Parse a string such as "1,2,3", a sequence of numbers, or a single number. `convert` parses each item."""
    if isinstance(value, bytes | Mapping | Set):
        raise TypeError("no sequence of numbers")
    if isinstance(value, str):
        value = value.split(",")
    elif isinstance(value, Real):
        value = [value]
    return tuple(map(convert, value))


def parse_whole_number(value: Any) -> int:
    """Parse a string or an integer. A float is refused rather than rounded."""
    return int(value) if isinstance(value, str) else operator.index(value)


def parse_shape(value: Any) -> tuple[int, ...]:
    """Parse the sizes of some axes, such as "1,3,224,224"."""
    return parse_numbers(value, parse_whole_number)


def parse_range(value: Any) -> tuple[float, float]:
    """Parse exactly two numbers, such as "0,255"."""
    low, high = parse_numbers(value, float)
    return low, high


def parse_by_name[T](given: Any, separator: str, flag: str, form: str, convert: Callable[[Any], T]) -> dict[str, T]:
    """Parse an option that holds a value for each of several names. `convert` parses each value.

    `given` is a mapping, one or more strings with `separator` between name and value, or a bare list. A value without
    a name gets the key "", which stands for every name. A `UsageError` says that `flag` takes `form`.
    """
    try:
        if isinstance(given, Mapping):
            # Unlike `str(name)`, this raises TypeError for a key that is not a string.
            return {str.__str__(name): convert(value) for name, value in given.items()}
        items: list[Any] = [given] if isinstance(given, str | bytes) else list(given)
        if not all(isinstance(item, str) for item in items):
            return {"": convert(items)}
        parsed = {}
        for item in items:
            name, _, value = item.rpartition(separator)
            parsed[name] = convert(value)
        return parsed
    except TypeError, ValueError, OverflowError:
        raise UsageError(f"{flag} takes {form}, not {given!r}") from None
