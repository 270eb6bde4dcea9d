"""Every Python under `kernelrank run` imports this as it starts. It waits for the program to import Triton.

That Python may be any release, in any environment, so this imports nothing of kernelrank's until a kernel is launched.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_AUTOTUNER = "triton.runtime.autotuner"


def _replace_run(kind: Any) -> None:
    """The class stays Triton's, so that libraries' own subclasses and imports of it are covered too."""
    original = kind.run
    chosen: list[Any] = []

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not chosen:
            try:
                import kernelrank.tuner.tuner  # noqa: F401 (fails if a dependency is missing)
                from kernelrank.tuner import kernel

                chosen.append(kernel.run)
            except (ImportError, SyntaxError) as error:
                chosen.append(original)
                print(
                    f"warning: Triton's own autotuner is used, because kernelrank cannot be imported ({error}): "
                    f"install it for {sys.executable}",
                    file=sys.stderr,
                )
        return chosen[0](self, *args, **kwargs)

    kind.run = run


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _AUTOTUNER:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == _AUTOTUNER:
                    _replace_run(module.Autotuner)

            spec.loader.exec_module = exec_module
        return spec


def _start() -> None:
    sys.meta_path.insert(0, _Finder())
    # This file hides any other of its name, such as a distribution's, which must still run.
    here = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120 (pathlib is slow to import)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


if __name__ == "sitecustomize":
    _start()
