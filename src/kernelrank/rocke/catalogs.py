"""A Python catalog with an instance for each candidate of a rocKE registry, under the candidate's name."""

import importlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from kernelrank.backends.python.catalog import Function, PythonCatalog
from kernelrank.backends.python.source import source_digest
from kernelrank.core.errors import InputError
from kernelrank.core.files import digest, read_bytes
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.problem import Scalar
from kernelrank.rocke.requests import conv_request_fields

Problem = Mapping[str, Any]

_OPERANDS = {"conv_fwd": ("x", "w", "y"), "conv_dgrad": ("dy", "w", "dx")}
_TABLE = "sub_gemms"


def _flat(value: object, name: str = "") -> Iterator[tuple[str, Scalar]]:
    """The scalars of a spec, however deep. A direct convolution keeps its knobs as JSON text."""
    if name == "knobs" and isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value or "{}")
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flat(item, str(key))
    elif isinstance(value, tuple | list):
        yield from (
            (f"{name}_{i}", item) for i, item in enumerate(value) if isinstance(item, int | float | str)
        )
    elif isinstance(value, int | float | str) and name not in ("name", "arch"):
        yield name, value


def _own_spec(candidate: Any) -> Any:
    """The one spec of a candidate that was made from an instance list.

    rocKE gives it out only for a request that the candidate admits, and a catalog must be the same for any list of
    shapes. So it is read from the closure of `select_spec`.
    """
    select = candidate.select_spec
    return inspect.getclosurevars(select).nonlocals.get("spec") if inspect.isfunction(select) else None


class _RegistryCatalog(PythonCatalog):
    """Its configs only name the candidates. `identity` gives what decides a candidate's speed."""

    def __init__(self, candidates: list[Any], identity: Callable[[Any], object], **options: Any) -> None:
        super().__init__(configs=[{"candidate": candidate.name} for candidate in candidates], **options)
        self.configs = {candidate.name: {"candidate": candidate.name} for candidate in candidates}
        self._candidates, self._identity = candidates, identity

    def describe(self) -> Catalog:
        """rocKE's first candidate has the lowest priority number, and ours the highest."""
        instances = []
        for place, candidate in enumerate(self._candidates):
            spec = _own_spec(candidate)
            knobs = {"algorithm": candidate.algorithm, **dict(_flat(spec))}
            identity = [candidate.name, candidate.abi_version, knobs, self._identity(candidate), self.version]
            instances.append(Instance(candidate.name, knobs, priority=-place, digest=digest(identity)))
        return Catalog(self.name, self.op, tuple(instances), operation=self.operation)


def registry_catalog(
    registry: Any,
    op: Any,
    *,
    arch: str,
    request: Callable[[Problem], Any],
    inputs: Function,
    reference: Function,
    bind: Callable[[Any, Any, Any], Function],
    identity: Callable[[Any], object] | None = None,
    **options: Any,
) -> PythonCatalog:
    """The registry's candidates for `arch`. A candidate serves a problem if it admits `request(problem)`.

    `bind(request, candidate, spec)` is not timed, and gives the function that launches it on the arguments.
    `identity(candidate)` says what makes its timings stale, and is by default the source of `bind` and of the
    candidate's builder. Further `options` are those of `PythonCatalog`.
    """
    return _catalog(
        list(registry.for_arch(arch)),
        arch,
        request,
        bind,
        identity,
        op=op,
        inputs=inputs,
        reference=reference,
        **options,
    )


def _catalog(
    candidates: list[Any],
    arch: str,
    request: Callable[[Problem], Any],
    bind: Callable[[Any, Any, Any], Function],
    identity: Callable[[Any], object] | None,
    **options: Any,
) -> PythonCatalog:
    if not candidates:
        raise InputError(f"the registry has no candidate for {options['op']} on {arch}", "registry")
    named = {candidate.name: candidate for candidate in candidates}

    def pinned(problem: Problem, candidate: Any) -> Any:
        """An opt-in candidate admits only a request that names it."""
        made = request(problem)
        opt_in = getattr(candidate, "opt_in", False)
        return replace(made, algorithm=candidate.algorithm, spec_id=candidate.spec_id) if opt_in else made

    def serves(problem: Problem, candidate: str) -> bool:
        try:
            return bool(named[candidate].admits(pinned(problem, named[candidate]))[0])
        except InputError:
            return False

    def prepare(problem: Problem, candidate: str) -> dict[str, Function]:
        made = pinned(problem, own := named[candidate])
        return {"launch": bind(made, own, own.select_spec(made))}

    def launch(*arguments: Any, candidate: str, launch: Function) -> Any:
        return launch(*arguments)

    code = cache(source_digest)
    return _RegistryCatalog(
        candidates,
        identity or (lambda candidate: [code(bind), code(candidate.build)]),
        **{"run": launch, "serves": serves, "prepare": prepare, "name": "rocke"} | options,
    )


def _cached_binaries(folder: Path, arch: str) -> dict[str, tuple[Path, str]]:
    """By identity, as JSON, the code object and the kernel's name."""
    found = {}
    for path in sorted((folder / arch).glob("*/*.meta.json")):
        try:
            meta = json.loads(read_bytes(path))
            blob = folder / arch / "blobs" / f"{meta['blob']}.hsaco"
            found[_identity_key(meta["identity"])] = blob, meta["kernel_name"]
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path} is not a valid entry of rocKE's kernel cache: compile it again"
            ) from error
    if not found:
        raise InputError(
            f"{folder} has no kernels for {arch}: fill it with rocKE's --compile-all --cache-dir", "cache"
        )
    return found


def _identity_key(identity: Any) -> str:
    return json.dumps(identity if isinstance(identity, Mapping) else asdict(identity), sort_keys=True)


def conv_catalog(registry: Any, op: str, *, arch: str, cache_dir: str | Path) -> PythonCatalog:
    """rocKE's grouped convolutions, for `conv_fwd` or `conv_dgrad`, on PyTorch's tensors.

    `cache_dir` is the folder of compiled kernels that rocKE's `--compile-all` fills. Their bytes are the digests.
    """
    from kernelrank.backends import vendor

    if op not in _OPERANDS:
        raise InputError(f"rocKE has launch plans for {' and '.join(_OPERANDS)}, not for {op}", "op")
    try:
        conv, runtime = map(
            importlib.import_module, ("dispatch.grouped_convolution", "rocke.runtime.launcher")
        )
    except ImportError as error:
        raise InputError(
            f"{error}: install rocKE's platform folder, and put its library on the path"
        ) from error
    binaries, torch = _cached_binaries(Path(cache_dir), arch), vendor.torch

    def content(candidate: Any) -> list[str]:
        spec = _own_spec(candidate)
        entries = (binaries.get(_identity_key(identity)) for identity in (*spec.helpers, spec.identity))
        return [digest(read_bytes(entry[0])) if entry else "" for entry in entries]

    @cache
    def launcher(key: str, signature: str) -> Any:
        if key not in binaries:
            raise InputError(f"its kernel is not in {cache_dir}")
        path, name = binaries[key]
        return runtime.KernelLauncher(
            hsaco=read_bytes(path), kernel_name=name, signature=json.loads(signature)
        )

    def bind(request: Any, candidate: Any, spec: Any) -> Function:
        """The plan and dgrad's table are made and uploaded here, outside the timing."""
        plan, device = conv.launch_plan_for(request, spec), "cuda" if torch.cuda.is_available() else "cpu"
        table = {_TABLE: torch.tensor(plan.sub_gemm_table, dtype=torch.int32, device=device)}
        steps = [
            (
                step,
                launcher(_identity_key(step.identity), json.dumps(step.signature)),
                runtime.LaunchConfig(grid=step.grid, block=step.block, fence=False),
            )
            for step in plan.steps
        ]
        accumulates = getattr(spec.identity, "split_k", 1) > 1

        def run(*operands: Any) -> Any:
            scratch = {
                n: torch.empty(size, dtype=torch.uint8, device=device) for n, size in plan.workspaces.items()
            }
            buffers = dict(zip(_OPERANDS[op], operands, strict=True)) | scratch | table
            pointers = {name: tensor.data_ptr() for name, tensor in buffers.items()}
            sizes = {name: tensor.nbytes for name, tensor in buffers.items()}
            if accumulates:
                operands[-1].zero_()
            for step, kernel, config in steps:
                kernel(plan.values(step, pointers, sizes), config=config)
            return operands[-1]

        return run

    def run(first: Any, second: Any, out: Any, *, candidate: str, launch: Function) -> Any:
        return launch(first, second, out)

    def is_for_op(candidate: Any) -> bool:
        if (spec := _own_spec(candidate)) is None:
            raise InputError(
                f"{candidate.name} is not from one of rocKE's instance lists: use registry_catalog",
                "registry",
            )
        return f"conv_{spec.direction}" == op

    return _catalog(
        list(filter(is_for_op, registry.for_arch(arch))),
        arch,
        lambda problem: conv.ConvGroupedRequest(arch=arch, **conv_request_fields(problem)),
        bind,
        content,
        op=op,
        run=run,
        inputs=vendor.conv_operands,
        reference=vendor.conv_into,
        outputs=[2],
        synchronises=False,
    )
