"""An autotuned Triton kernel: Triton's own class, so that libraries and torch.compile know it, with another `run`."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner, Heuristics

from kernelrank.backends.python.configs import Config
from kernelrank.tuner.call import Call
from kernelrank.tuner.options import Options
from kernelrank.tuner.state import State

_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook", "ir_override")
_NO_SIZE = re.compile("stride|seed|offset", re.IGNORECASE)

_type_names: dict[object, str] = {}


def run(self: Any, *args: Any, **kwargs: Any) -> Any:
    """It works on any of Triton's autotuners, and `cache` has Triton's keys: `kernelrank run` relies on both."""
    names = self.arg_names
    named = dict(zip(names, args, strict=False))
    named.update(kwargs)
    if len(self.configs) > 1:
        values = [named[name] for name in self.keys if name in named and name in names]
        for value in named.values():
            if type(value) is not int and (dtype := getattr(value, "dtype", None)) is not None:
                values.append(_type_names.get(dtype) or _type_names.setdefault(dtype, str(dtype)))
        key = tuple(values)
        config = self.cache.get(key)
        if config is None:
            call = _KernelCall(self, args, kwargs, {name: named[name] for name in names if name in named})
            if kwargs.get("warmup"):  # heuristics around an autotuner pass their `warmup` on this way
                return [call.binary(config) for config in call.candidates()]
            config = vars(self).setdefault("tuning", State(Options())).choose(key, call)
        if (tuning := vars(self).get("tuning")) and tuning.reports and not kwargs.get("warmup"):
            tuning.count(key)
    else:
        config = self.configs[0]
    self.best_config = config
    chosen = config.all_kwargs()
    if config.pre_hook is not None:
        config.pre_hook(named | chosen)
    return self.fn.run(*args, **kwargs, **chosen)


def _as_config(config: Config) -> Config:
    if not isinstance(config, Mapping):
        return config
    launch = {name: value for name, value in config.items() if name in _LAUNCH_OPTIONS}
    return triton.Config({name: value for name, value in config.items() if name not in launch}, **launch)


class TunedKernel(Autotuner):  # type: ignore[misc]
    def __init__(self, function: Any, options: Options, configs: list[Config], **arguments: Any) -> None:
        if any(isinstance(config, Mapping) for config in configs):
            configs = list(map(_as_config, configs))
        super().__init__(function, function.arg_names, configs, **arguments)
        self.tuning = State(options)

    run = run


class _KernelCall(Call):
    def __init__(
        self, owner: Any, args: Sequence[Any], kwargs: Mapping[str, Any], named: Mapping[str, Any]
    ) -> None:
        super().__init__(owner, args, kwargs, named)
        self._heuristics, kernel = [], owner.fn
        while isinstance(kernel, Heuristics | Autotuner):
            self._heuristics += list(getattr(kernel, "values", {}).items())
            kernel = kernel.fn
        self._interpreted = type(kernel).__name__ == "InterpretedFunction"
        self.compiler = f"triton {triton.__version__}" + ", interpreted" * self._interpreted
        self.sizes = frozenset(n for n in owner.arg_names if n not in owner.keys and not _NO_SIZE.search(n))
        self._defaults = {p.name: p.default for p in getattr(kernel, "params", ()) if p.has_default}

    def candidates(self) -> list[Config]:
        self.owner.nargs = dict(zip(self.owner.arg_names, self.args, strict=False))
        try:
            return list(self.owner.prune_configs(dict(self.kwargs)))
        finally:
            self.owner.nargs = None

    def run(self, config: Config) -> None:
        self.owner.fn.run(*self.args, **self.kwargs, **config.all_kwargs())

    def binary(self, config: Config) -> Any:
        return self.owner.fn.run(*self.args, **{**self.kwargs, "warmup": True}, **config.all_kwargs())

    def _prepared(self, config: Config) -> Any:
        if config.pre_hook:  # it may set a tensor descriptor's block shape, which is compiled in
            config.pre_hook(self.hook_arguments(config))
        return self.binary(config)

    def compile(self, configs: Sequence[Config]) -> None:
        if self._interpreted:
            return
        if len(configs) > 1:
            with (
                suppress(Exception),
                ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
                triton.AsyncCompileMode(pool, ignore_errors=True),
            ):
                for config in configs:
                    with suppress(Exception):
                        self._prepared(config)
        for config in configs:
            with suppress(Exception):
                self._prepared(config)._init_handles()

    def loads(self, config: Config) -> bool:
        if self._interpreted or config.pre_hook:
            return True
        try:
            self.binary(config)._init_handles()
        except Exception:
            return False
        return True

    def blocks(self, config: Config) -> float:
        try:
            grid = self.kwargs["grid"]
            if callable(grid):
                meta = self._defaults | self.hook_arguments(config)
                for name, heuristic in self._heuristics:
                    meta[name] = heuristic(meta)
                grid = grid(meta)
            return float(math.prod(map(int, grid)))
        except Exception:  # the launch will raise it again, as this config's status
            return math.nan
