"""Getting a Python catalog from its file, and into a worker process."""

import functools
import importlib
import io
import linecache
import pickle
import pkgutil
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from kernelrank.backends.python.catalog import PythonCatalog, error_text
from kernelrank.core.errors import InputError
from kernelrank.core.files import digest, read_bytes

_STARTED = time.time()
_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata")
_CACHED = type(functools.cache(int))

_files: dict[tuple[Path, str], ModuleType] = {}


def load_file(path: Path) -> ModuleType:
    """Run the file, once for each content that it has. As for a script, its neighbours can be imported."""
    path, source = path.resolve(), read_bytes(path)
    if (key := (path, digest(source))) not in _files:
        module = ModuleType(f"_kernelrank_catalog_{digest([str(path), key[1]])}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        linecache.checkcache(str(path))
        try:
            # Not through the import system, whose bytecode cache misses an edit made within the same second.
            with redirect_stdout(sys.stderr):  # a command's own output may be JSON
                exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise InputError(f"{path} raised {error_text(error)}") from None
        _files[key] = module
    return _files[key]


def _file_global(path: Path, name: str) -> Any:
    return getattr(load_file(path), name)


def _importable(module: ModuleType) -> bool:
    """Whether a new process with this `sys.path` would find it, unlike a script or a test that pytest has loaded."""
    top = module.__name__.partition(".")[0]
    if top == "__main__":
        return False
    if top in sys.stdlib_module_names or top == "kernelrank":
        return True
    finders = [f for f in sys.meta_path if "pytest" not in type(f).__module__]
    return any(finder.find_spec(top, None) for finder in finders)


def _rebuild_kernel(function: FunctionType, lines: list[str], options: dict[str, Any]) -> Any:
    name = function.__code__.co_filename
    linecache.cache[name] = (sum(map(len, lines)), None, lines, name)  # Triton reads a kernel's source
    return importlib.import_module("triton").jit(function, **options)


def _rebuild_cached(function: FunctionType, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What a worker can import goes by name, and the rest by value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: dict[str, ModuleType] = {}
        self._paths = {module.__name__: path for (path, _), module in _files.items()}
        self._importable = functools.cache(_importable)

    def reducer_override(self, value: Any) -> Any:
        kernel = type(value).__name__ in ("JITFunction", "InterpretedFunction")
        named = value.fn if kernel else value
        if not isinstance(named, FunctionType | type | _CACHED):
            return super().reducer_override(value)
        module, name = sys.modules.get(named.__module__), getattr(named, "__qualname__", "")
        at_top = module is not None and vars(module).get(name) is value
        if module and at_top and module.__name__ in self._paths:
            return _file_global, (self._paths[module.__name__], name)
        importable = module is not None and module.__name__ not in self._paths and self._importable(module)
        if kernel and at_top and importable:
            return pkgutil.resolve_name, (f"{named.__module__}:{name}",)
        if module and not importable and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.by_value[module.__name__] = module
        if kernel:
            options = vars(value).get("kwargs") or {n: vars(value).get(n) for n in _JIT_OPTIONS}
            return _rebuild_kernel, (named, linecache.getlines(value.fn.__code__.co_filename), options)
        if isinstance(value, _CACHED) and not (at_top and importable):
            return _rebuild_cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


@dataclass(frozen=True)
class Packed:
    """A catalog for a worker. `digest` is of its code as the parent, which began at `since`, had loaded it."""

    content: bytes
    search_path: tuple[str, ...]
    digest: str
    since: float

    def unpack(self) -> PythonCatalog:
        sys.path[:] = dict.fromkeys([*self.search_path, *sys.path])
        try:
            catalog: PythonCatalog = pickle.loads(self.content)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"a worker could not load the catalog: {error_text(error)}") from None
        if (edited := self._edited()) and _code_digest(catalog) != self.digest:
            raise InputError(
                f"{edited} was edited after it was imported: run the program again, or reload it"
            )
        return catalog

    def _edited(self) -> str | None:
        paths = (
            vars(module).get("__file__")
            for module in list(sys.modules.values())
            if isinstance(module, ModuleType)
        )
        own = (Path(path) for path in paths if path and "-packages/" not in path)
        return next((str(path) for path in own if path.is_file() and path.stat().st_mtime > self.since), None)


def _code_digest(catalog: PythonCatalog) -> str:
    return digest([[instance.digest for instance in catalog.describe().instances], catalog.check_digest()])


def pack(catalog: PythonCatalog) -> Packed:
    content = io.BytesIO()
    pickler = _Pickler(content)
    try:
        if origin := next(
            ((p, n) for (p, _), m in _files.items() for n, v in vars(m).items() if v is catalog), None
        ):
            content.write(pickle.dumps(_FileGlobal(*origin)))
        else:
            pickler.dump(catalog)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"the catalog cannot be sent to a worker process ({error}): make that object inside inputs or prepare, "
            "or define the catalog in a file and name it as FILE.py:NAME"
        ) from None
    finally:
        for module in pickler.by_value.values():
            cloudpickle.unregister_pickle_by_value(module)
    return Packed(
        content.getvalue(), tuple(str(Path(p).absolute()) for p in sys.path), _code_digest(catalog), _STARTED
    )


@dataclass(frozen=True)
class _FileGlobal:
    """Unpickles as a variable of a catalog's file, so nothing in that file needs to be picklable."""

    path: Path
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _file_global, (self.path, self.name)
