"""`kernelrank.autotune`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from kernelrank.backends.python.configs import check_config
from kernelrank.core.errors import InputError, brief
from kernelrank.tuner.function import TunedFunction
from kernelrank.tuner.options import Options

if TYPE_CHECKING:
    from kernelrank.models.model import Model


def autotune(
    configs: Iterable[Any],
    key: Iterable[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
    *,
    op: str | None = None,
    model: "Model | str | PathLike[str] | None" = None,
    shortlist: int = 1,
    tolerance: float | None = None,
    scratch: Iterable[str] = (),
    policy: str | PathLike[str] | None = None,
    report: str | PathLike[str] | None = None,
    audit: float | None = None,
) -> Callable[[Any], Any]:
    """Like `triton.autotune`, for a Triton kernel or a plain function, but it learns which configs to time.

    `configs` are dictionaries or `triton.Config`s. Triton's deprecated `warmup`, `rep` and `use_cuda_graph` have
    no effect. Timings are kept in `$KERNELRANK_STORE`, if that is set, under `op`, by default the function's name.

    With `model`, a model or its file, its first `shortlist` picks are timed, and nothing is if that is 1.
    `tolerance` is how far the configs' results may differ, as a share of their size, if not by their type's rounding.
    `scratch` names the arguments whose contents may differ from config to config.
    `policy` is a file of bans and pins. A change in it, or in the model's file, also reaches the keys that are known.
    `report` is an endpoint's URL or a store's folder that gets call counts and times, and `audit` is the share of the
    keys on which more configs are timed for it. They default to `$KERNELRANK_REPORT` and `$KERNELRANK_AUDIT`.
    """
    listed = _listed(configs, "configs")
    for config in listed:
        check_config(config)
    options = Options(
        op, model, shortlist, tolerance, tuple(_listed(scratch, "scratch")), policy, report, audit
    )
    arguments: dict[str, Any] = {
        "configs": listed,
        "key": _listed(key, "key"),
        "prune_configs_by": prune_configs_by,
        "reset_to_zero": _listed(reset_to_zero, "reset_to_zero"),
        "restore_value": _listed(restore_value, "restore_value"),
        "pre_hook": pre_hook,
        "post_hook": post_hook,
        "do_bench": do_bench,
        "cache_results": cache_results,
    }

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if hasattr(function, "arg_names") and hasattr(function, "run"):
            from kernelrank.tuner.kernel import TunedKernel  # imports Triton

            _check_names(function, function.arg_names, scratch=options.scratch)
            return TunedKernel(function, options, **arguments)
        if not callable(function):
            raise InputError(f"autotune decorates a Triton kernel or a function, not {brief(function)}")
        parameters = inspect.signature(function).parameters
        names = [name for name, found in parameters.items() if found.kind != found.VAR_KEYWORD]
        lists = {name: arguments[name] for name in ("key", "reset_to_zero", "restore_value")}
        _check_names(function, names, scratch=options.scratch, **lists)
        return TunedFunction(function, options, **arguments)

    return decorate


def _listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable | None):
        raise InputError(f"{name} must be a list, not {brief(values)}", name)
    return values if isinstance(values, list) else list(values or ())


def _check_names(function: Any, known: list[str], **lists: Iterable[str]) -> None:
    for parameter, names in lists.items():
        for name in names:
            if name not in known:
                raise InputError(
                    f"{parameter} names {brief(name)}, which is no argument of "
                    f"{getattr(function, '__name__', 'the function')}: choose from {', '.join(known)}",
                    parameter,
                )
