"""An autotuned plain function. It needs neither PyTorch nor Triton."""

import inspect
import sys
from collections.abc import Callable, Hashable, Mapping
from functools import update_wrapper
from types import MethodType
from typing import Any

from kernelrank.backends.python.configs import Config, settings
from kernelrank.core.errors import InputError
from kernelrank.tuner.call import Call
from kernelrank.tuner.options import Options
from kernelrank.tuner.state import State


def _hashable(value: Any) -> Hashable:
    if isinstance(value, type):  # np.float32, for one, has an array's attributes
        return value
    if getattr(value, "ndim", 0):
        return "shape", *value.shape
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, dict):
        return tuple((name, _hashable(item)) for name, item in value.items())
    plain = value.item() if hasattr(value, "item") else value
    if type(plain).__hash__ is None:  # a set, or a dataclass that is not frozen
        return repr(plain)
    return plain if plain == plain else "nan"


def _types(value: Any) -> list[Hashable]:
    """Those of the arrays in `value`. Keywords count in the order of their names, whatever the call's."""
    if getattr(value, "ndim", 0):
        return [getattr(value, "dtype", None)]
    if isinstance(value, dict):
        return [dtype for name in sorted(value, key=str) for dtype in _types(value[name])]
    # A long list of numbers is not searched.
    if (
        isinstance(value, list | tuple)
        and value
        and (len(value) <= 16 or hasattr(value[0], "__array_namespace__") or hasattr(value[0], "data_ptr"))
    ):
        return [dtype for item in value for dtype in _types(item)]
    return []


def _compiling() -> bool:
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_compiling())


class TunedFunction:
    """It has the attributes of Triton's autotuner: `best_config`, `cache`, `configs`, `keys`, `fn` and the rest."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        configs: list[Config],
        key: list[str],
        prune_configs_by: Mapping[str, Any] | None,
        reset_to_zero: list[str],
        restore_value: list[str],
        pre_hook: Callable[..., object] | None,
        post_hook: Callable[..., object] | None,
        do_bench: Callable[..., Any] | None,
        cache_results: bool,
    ) -> None:
        update_wrapper(self, function)
        self.fn = self.base_fn = function
        self.configs, self.keys = configs or [{}], key
        self.reset_to_zero, self.restore_value = (
            reset_to_zero,
            restore_value,
        )  # every array is restored anyway
        self.pre_hook, self.post_hook = (
            pre_hook or self._reset,
            post_hook or (lambda arguments, exception: None),
        )
        pruning = prune_configs_by or {}
        self.early_config_prune, self.perf_model = (
            pruning.get("early_config_prune"),
            pruning.get("perf_model"),
        )
        self.configs_top_k = pruning.get("top_k", 1.0)
        self._do_bench, self.cache_results = do_bench, cache_results
        self.cache: dict[Hashable, Config] = {}
        self.best_config: Config = None
        self.tuning = State(options)
        parameters = inspect.signature(function).parameters.values()
        self.arg_names = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self._rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._accepted = (
            None if any(p.kind == p.VAR_KEYWORD for p in parameters) else {p.name for p in parameters}
        )

    def _reset(self, arguments: Mapping[str, Any], reset_only: bool = False) -> None:
        for name in self.reset_to_zero:
            if (array := arguments[name]) is not None:
                array[...] = 0

    def keywords(self, config: Config) -> Mapping[str, Any]:
        """Of a `triton.Config`'s launch options, such as `num_warps`, those that the function takes."""
        if isinstance(config, Mapping) or self._accepted is None:
            return settings(config)
        return {n: v for n, v in settings(config).items() if n in self._accepted or n in config.kwargs}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = {**self._defaults, **dict(zip(self.arg_names, args, strict=False)), **kwargs}
        if self._rest:
            named[self._rest] = args[len(self.arg_names) :]
        if len(self.configs) == 1:
            config = self.configs[0]
        else:
            key = (*[_hashable(named.get(name)) for name in self.keys], *_types(named))
            config = self.cache.get(key)
            if config is None:
                choose = self.tuning.choose
                if "torch._dynamo" in sys.modules:  # torch.compile must not trace the tuner
                    choose = sys.modules["torch"].compiler.disable(choose)
                config = choose(key, _FunctionCall(self, args, kwargs, named))
            if self.tuning.reports and not _compiling():
                self.tuning.count(key)
        self.best_config = config
        if hook := getattr(config, "pre_hook", None):
            hook({**named, **settings(config)})
        return self.fn(*args, **kwargs, **self.keywords(config))

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return str(self.fn.__qualname__)


class _FunctionCall(Call):
    def candidates(self) -> list[Config]:
        owner, configs = self.owner, self.owner.configs
        if owner.early_config_prune:
            configs = owner.early_config_prune(configs, dict(self.named), **self.kwargs)
        if not configs:
            raise InputError("early_config_prune left no config: return at least one", "prune_configs_by")
        if owner.perf_model:
            most = owner.configs_top_k
            most = (
                max(1, int(len(owner.configs) * most)) if isinstance(most, float) and most <= 1 else int(most)
            )
            configs = sorted(configs, key=lambda config: owner.perf_model(**self.hook_arguments(config)))[
                :most
            ]
        return list(configs)

    def run(self, config: Config) -> object:
        return self.owner.fn(*self.args, **self.kwargs, **self.owner.keywords(config))
