"""The values of a problem's fields as files spell them, and what fills in for those that they leave out."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.formats import spellings
from kernelrank.formats.cells import parse_number

Record = Mapping[str, Any]
_YES, _NO = ("t", "c", "true", "1", "yes", "y", "transpose"), ("n", "false", "0", "no", "f", "none")


@dataclass
class Defaults:
    """What fills in for a file. `notes` counts what had to be assumed or passed over, for the user to read.

    `fields` are those that the operation is known to have, from its catalog or its model.
    `own` says that `op` is a catalog's or a model's name, so that `matmul` is not taken as a spelling of `gemm`.
    """

    op: str | None = None
    dtype: str | None = None
    layout: str | None = None
    fields: Collection[str] = ()
    own: bool = False
    notes: Counter[str] = field(default_factory=Counter)
    ignored: Counter[str] = field(default_factory=Counter)

    def gap(self, field: str | None) -> None:
        """Note an empty cell. Those of depth and height are usual in a table of several ranks."""
        if field in ("groups", "batch", "stride", "pad", "dilation", "stride_w", "pad_w", "dilation_w"):
            self.notes[f"where {field} is empty, its default was taken"] += 1

    def remarks(self) -> list[str]:
        names = [name if name.isprintable() and len(name) < 40 else brief(name, 40) for name in self.ignored]
        listed = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
        return [*self.notes, *[f"passed over, as not part of a problem: {listed}"] * bool(names)]

    def need_dtype(self) -> str:
        if self.dtype is None:
            raise InputError("it states no data type: pass --dtype, such as --dtype bf16", "dtype")
        return self.dtype


def same(field: str, one: Any, other: Any) -> bool:
    return bool(field_value(field, one) == field_value(field, other))


def whole(value: Any) -> Any:
    """Text that spells a number becomes one. `parse_problem` checks the result."""
    number = parse_number(value.strip()) if isinstance(value, str) else value
    number = value if number is None else number
    return int(number) if isinstance(number, float) and number.is_integer() else number


def is_true(value: Any, name: str) -> bool:
    text = re.sub("^(cu|hip)blas_op_|^rocblas_operation_", "", str(whole(value)).lower())
    if text not in _YES + _NO:
        raise InputError(f"{name} must be true or false, not {brief(value)}", name)
    return text in _YES


def dtype_of(fields: Record, defaults: Defaults) -> Any:
    return field_value("dtype", fields.get("dtype") or fields.get("dtype_a") or defaults.need_dtype())


def field_value(name: str, value: Any) -> Any:
    if name == "bias":
        return is_true(value, name)
    return (name.startswith("dtype") and spellings.parse_dtype(str(value))) or value
