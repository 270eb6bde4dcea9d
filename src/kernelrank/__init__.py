"""Time GPU kernels, learn to rank them, and launch the best one for each shape."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "KernelrankError",
    "Model",
    "Operation",
    "PythonCatalog",
    "autotune",
    "collect",
    "evaluate",
    "fit",
    "join",
    "load",
    "shapes",
]

if TYPE_CHECKING:
    from kernelrank.api.ranking import evaluate, fit
    from kernelrank.api.timing import collect, shapes
    from kernelrank.backends.joining import join
    from kernelrank.backends.python.catalog import PythonCatalog
    from kernelrank.core.errors import InputError, KernelrankError
    from kernelrank.core.records.operation import Operation
    from kernelrank.models import load
    from kernelrank.models.model import Model
    from kernelrank.tuner.decorator import autotune
else:
    # Each name loads on first use: workers and dispatchers import this package, and need none of pandas.
    _MODULES = {
        "InputError": "core.errors",
        "KernelrankError": "core.errors",
        "Model": "models.model",
        "Operation": "core.records.operation",
        "PythonCatalog": "backends.python.catalog",
        "autotune": "tuner.decorator",
        "collect": "api.timing",
        "evaluate": "api.ranking",
        "fit": "api.ranking",
        "join": "backends.joining",
        "load": "models",
        "shapes": "api.timing",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'kernelrank' has no attribute {name!r}")
        return getattr(import_module(f"kernelrank.{_MODULES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
