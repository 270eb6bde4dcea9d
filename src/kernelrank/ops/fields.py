"""The checks on a problem's fields that all operations share."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.dtypes import ELEMENT_BITS, canonical_dtype
from kernelrank.core.records.problem import MAX_ELEMENTS, MAX_EXTENT, MAX_TEXT


def required(raw: Mapping[str, Any], name: str) -> Any:
    if raw.get(name) is None:
        raise InputError(f"the problem has no {name}: add it", name)
    return raw[name]


def text(raw: Mapping[str, Any], name: str) -> str:
    value = required(raw, name)
    if not isinstance(value, str) or not 0 < len(value) <= MAX_TEXT or not value.isprintable():
        raise InputError(f"{name} must be text of 1 to {MAX_TEXT} characters, not {brief(value)}", name)
    return value


def whole(value: Any, name: str, least: int = 1) -> int:
    if type(value) is not int and not isinstance(value, bool):
        integral = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        value = int(value) if integral else value
    if type(value) is not int or not least <= value <= MAX_EXTENT:
        raise InputError(
            f"{name} must be a whole number from {least} to {MAX_EXTENT}, not {brief(value)}", name
        )
    return value


def dtype_of(raw: Mapping[str, Any], key: str = "dtype") -> str:
    spelling = text(raw, key)
    if name := canonical_dtype(spelling):
        return name
    raise InputError(f"unknown {key} {brief(spelling)}: use one of {', '.join(ELEMENT_BITS)}", key)


def refuse_unknown(raw: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name in raw:
        if name not in known and name != "count":
            message = f"a {raw['op']} problem has no key {brief(name)}: its keys are {', '.join(known)}"
            raise InputError(message, str(name)[:MAX_TEXT])


def refuse_oversized(name: str, *sizes: int) -> None:
    if max(sizes) > MAX_ELEMENTS:
        raise InputError(
            f"a tensor of {max(sizes):.3g} elements is over the limit of 2^53: check the extents", name
        )
