"""A built catalog: a folder with `catalog.json` and the code objects that its plans launch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.core.files import canonical_json, digest, read_bytes, read_json, write_json
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.plan import Argument, Formula, Kernel, Plan, Step, Tensor, Values
from kernelrank.core.records.problem import Problem

FORMAT = "kernelrank-built-catalog"
VERSION = 2  # which added what only the typed checking kernels use, so any other catalog is still saved as 1
MANIFEST = "catalog.json"
OBJECTS = "objects"
CHECK = "check:"  # before the labels of the checking kernels
TYPED_CHECK = f"{CHECK}typed_compare"  # a catalog has this helper if it needs the kernels for any type
ALIGNMENT = 16  # kernels are compiled for pointers that are multiples of this


@dataclass(frozen=True)
class BuiltCatalog:
    """`plans` has one for each instance, and `helpers` those of `references` and of the checking kernels.

    `tolerance` overrides the check's `relative` and `absolute` limits. `dropped` gives the reason for each
    instance of the catalog file that is not here. `expected` gives, by reference and output, the type of
    the expected values that are not fp32.
    """

    folder: Path
    arch: str
    compiler: str
    catalog: Catalog
    references: Catalog
    tensors: Mapping[str, Tensor]
    kernels: Mapping[str, Kernel]
    plans: Mapping[str, Plan]
    helpers: Mapping[str, Plan]
    tolerance: Mapping[str, float]
    dropped: Mapping[str, str]
    expected: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def code_object(self, kernel: Kernel) -> Path:
        """The kernel's file, after checking that it is still the one that was built."""
        path = self.folder / OBJECTS / kernel.file
        if digest(read_bytes(path)) != path.stem:
            raise InputError(f"{path} is damaged: run `kernelrank build` again")
        return path

    def buffers(self, problem: Problem) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The element type and the shape, in memory order, of each tensor."""
        values = Values(problem.variables)
        return {
            name: (str(values[t.dtype]), tuple(values.count(e, f"an extent of {name}") for e in t.shape))
            for name, t in self.tensors.items()
        }

    def check(self, name: str) -> Plan:
        """The plan of one of the collector's own kernels."""
        if CHECK + name not in self.helpers:
            raise InputError(
                "the catalog was built without the kernels that check this data type: "
                "state the type in a tensor's dtype or in a kernel's pointer, and build it again"
            )
        return self.helpers[CHECK + name]

    @cached_property
    def _workspaces(self) -> dict[str, Formula]:
        return {i.label: canonical_json(i.workspace) for i in self.catalog.instances if i.workspace}

    def workspace_bytes(self, label: str, values: Values) -> int:
        formula = self._workspaces.get(label)
        return values.count(formula, f"the workspace of {label}") if formula else 0

    def save(self) -> None:
        signatures: dict[tuple[Argument, ...], int] = {}

        def stored(plans: Mapping[str, Plan]) -> dict[str, Any]:
            return {
                label: [[s.kernel, signatures.setdefault(s.args, len(signatures)), s.grid] for s in plan]
                for label, plan in plans.items()
            }

        manifest = {
            "format": FORMAT,
            "version": VERSION if TYPED_CHECK in self.helpers else 1,
            "arch": self.arch,
            "compiler": self.compiler,
            "catalog": self.catalog.to_json(),
            "references": self.references.to_json(),
            "tensors": {
                name: {k: v for k, v in asdict(t).items() if v or k in ("shape", "output")}
                for name, t in self.tensors.items()
            },
            "kernels": {name: asdict(kernel) for name, kernel in self.kernels.items()},
            "plans": stored(self.plans),
            "helpers": stored(self.helpers),
            "arguments": list(signatures),
            "tolerance": self.tolerance,
            "dropped": self.dropped,
            **({"expected": self.expected} if self.expected else {}),
        }
        write_json(self.folder / MANIFEST, manifest)


def load_built(folder: Path) -> BuiltCatalog:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(
            f"{folder} is not a built catalog: make one with `kernelrank build CATALOG --out DIR`"
        )
    stored = read_json(path, FORMAT, VERSION)
    try:
        signatures = [tuple(Argument(*arg) for arg in args) for args in stored["arguments"]]

        def plans(name: str) -> dict[str, Plan]:
            return {
                label: tuple(Step(kernel, signatures[args], tuple(grid)) for kernel, args, grid in steps)
                for label, steps in stored[name].items()
            }

        return BuiltCatalog(
            folder=folder.resolve(),
            arch=stored["arch"],
            compiler=stored["compiler"],
            catalog=Catalog.from_json(stored["catalog"]),
            references=Catalog.from_json(stored["references"]),
            tensors={
                n: Tensor(
                    tuple(t["shape"]),
                    t["dtype"],
                    t["output"],
                    tuple(t.get("range", ())),
                    t.get("tolerance", {}),
                )
                for n, t in stored["tensors"].items()
            },
            kernels={name: Kernel(**kernel) for name, kernel in stored["kernels"].items()},
            plans=plans("plans"),
            helpers=plans("helpers"),
            tolerance=stored["tolerance"],
            dropped=stored["dropped"],
            expected=stored.get("expected", {}),
        )
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}): run `kernelrank build` again") from error
