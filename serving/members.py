"""What a dispatcher launches: the kernels of compiled catalogs and the functions of Python ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from kernelrank.backends import lookup
from kernelrank.backends.compiled.built import BuiltCatalog
from kernelrank.backends.compiled.launcher import Launcher
from kernelrank.backends.compiled.lookup import open_built
from kernelrank.backends.compiled.timer import Runnable
from kernelrank.backends.joining import AnyCatalog, joint
from kernelrank.backends.python.catalog import toolchain
from kernelrank.core.errors import InputError
from kernelrank.core.records.plan import Values
from kernelrank.core.records.problem import Problem
from kernelrank.devices.base import Card
from kernelrank.devices.cpu import CpuDevice
from kernelrank.devices.discovery import find_card, open_device
from kernelrank.serving import forks
from kernelrank.serving.functions import Arguments, Functions, JoinedTensors, new_array, python_card
from kernelrank.serving.tensors import Tensors
from kernelrank.serving.tuning import Tuner, Tuning


class Buffers(Protocol):
    """Checks the caller's arguments for one problem, and puts them in the form that its launches take."""

    def addresses(self, buffers: Mapping[str, Any], stream: int) -> dict[str, Any]: ...


class _Kernels:
    def __init__(self, launcher: Launcher, tune: bool) -> None:
        self._launcher, self._tuner = launcher, Tuner(launcher) if tune else None

    def prepare(self, label: str, problem: Problem) -> tuple[Runnable, int]:
        built, values = self._launcher.built, Values(problem.variables)
        return self._launcher.prepare(built.plans[label], values), built.workspace_bytes(label, values)

    def time(
        self, problem: Problem, labels: Sequence[str], tensors: Any, addresses: dict[str, Any], stream: int
    ) -> Tuning:
        assert self._tuner is not None
        return self._tuner.time(problem, labels, tensors, addresses, stream)


class Members:
    """`built` is the first compiled catalog, whose tensors every member takes. It is None if all are Python."""

    def __init__(self, catalog: AnyCatalog, device: str, tune: bool) -> None:
        found = lookup.members(catalog)
        compiled = [member for member in found if isinstance(member, str)]
        if compiled and not device.startswith("cpu"):
            forks.refuse_inherited_gpu()
        self.card: Card = find_card(device) if compiled else python_card(device)
        builts = [open_built(name, self.card.info.arch) for name in compiled]
        self.built: BuiltCatalog | None = builts[0] if builts else None
        if any(built.tensors != builts[0].tensors for built in builts):
            raise InputError(
                "the joined catalogs take different tensors: give them the same [tensors]", "catalog"
            )
        # Python functions reach the GPU by themselves, so they need no driver of ours.
        self.device = open_device(self.card) if builts else CpuDevice(self.card)
        python = [member for member in found if not isinstance(member, str)]
        self._functions = [Functions(member, self.built, self.card) for member in python]
        self._members: list[_Kernels | Functions] = [
            *(_Kernels(Launcher(b, self.device), tune) for b in builts),
            *self._functions,
        ]
        whole, self._owners = joint(found, [*(b.catalog for b in builts), *(m.describe() for m in python)])
        self.catalog = replace(whole, checked=all(b.catalog.checked for b in builts))  # see `serving`

    @property
    def compiler(self) -> str:
        return self.built.compiler if self.built else toolchain()

    def serving(self, problem: Problem) -> list[str] | None:
        """The labels that `serves` functions leave, where a member has one. The rules still apply to them."""
        accepted = {id(m): set(m.catalog.serving(problem)) for m in self._functions if m.catalog.serves}
        if not accepted:
            return None
        owners = self._owners.items()
        return [label for label, (i, own) in owners if own in accepted.get(id(self._members[i]), [own])]

    def buffers(self, problem: Problem) -> Buffers:
        if self.built is None:
            return Arguments()
        return (JoinedTensors if self._functions else Tensors)(self.built, problem, self.device)

    def prepare(self, label: str, problem: Problem) -> tuple[Runnable, int]:
        """The launch, and the bytes of its workspace."""
        member, own = self._owners[label]
        return self._members[member].prepare(own, problem)

    def time(
        self,
        problem: Problem,
        labels: Sequence[str],
        tensors: Buffers,
        addresses: dict[str, Any],
        stream: int,
    ) -> Tuning:
        merged = Tuning({}, {})
        for number, member in enumerate(self._members):
            if names := {self._owners[x][1]: x for x in labels if self._owners[x][0] == number}:
                times_us, rejected = member.time(problem, list(names), tensors, addresses, stream)
                merged.times_us.update({names[own]: value for own, value in times_us.items()})
                merged.rejected.update({names[own]: reason for own, reason in rejected.items()})
        return merged

    def new_outputs(self, problem: Problem, like: object) -> dict[str, Any]:
        """A buffer for each output of the compiled catalog, from the library of the array `like`."""
        assert self.built is not None
        shapes = {n: form for n, form in self.built.buffers(problem).items() if self.built.tensors[n].output}
        return {name: new_array(like, shape, dtype) for name, (dtype, shape) in shapes.items()}
