"""A config, which is a dictionary or a `triton.Config`, as an instance's knobs and label."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np

from kernelrank.backends.python.arrays import dtype_name, is_array
from kernelrank.backends.python.source import source_digest
from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import digest
from kernelrank.core.records.problem import MAX_TEXT, Scalar

Config = Any  # a dictionary or a triton.Config


def settings(config: Config) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else config.all_kwargs()


def check_config(config: object) -> None:
    if not isinstance(config, Mapping) and not hasattr(config, "all_kwargs"):
        raise InputError(
            f"a config must be a dictionary of knobs or a triton.Config, not {brief(config)}", "configs"
        )
    if not all(isinstance(key, str) for key in settings(config)):
        raise InputError(f"a config's keys must be text, unlike those of {brief(config)}", "configs")


def short_text(text: str, most: int = MAX_TEXT) -> str:
    if len(text) <= most and text.isprintable():
        return text
    return f"{text.encode('unicode_escape').decode()[: most - 17]}~{digest(text.encode(errors='replace'))}"


def scalar(value: Any) -> Scalar:
    if isinstance(value, Enum):
        return value.name
    if type(value).__name__ == "constexpr":
        value = value.value
    if isinstance(value, np.generic) or (is_array(value) and not value.ndim):
        value = value.item()
    if isinstance(value, bool) or (isinstance(value, int | float) and -1e300 < value < 1e300):
        return value
    if isinstance(value, np.dtype) or type(value).__name__ == "dtype":
        return dtype_name(value)
    if callable(value) and hasattr(value, "__name__"):  # its text would hold an address
        return short_text(
            f"<lambda {source_digest(value)}>" if value.__name__ == "<lambda>" else value.__name__
        )
    return short_text(str(value))


def knobs(config: Config) -> dict[str, Scalar]:
    return {name: scalar(value) for name, value in settings(config).items()}


def label(config: Config) -> str:
    stated: Mapping[str, Scalar] = knobs(config)
    if hook := getattr(config, "pre_hook", None):
        stated = {**stated, "pre_hook": getattr(hook, "__name__", type(hook).__name__)}
    return short_text(",".join(f"{name}={value}" for name, value in stated.items()) or "default")
