"""Where and how a Python catalog is timed. Only running it can tell, so on a machine with a GPU a child tries it."""

import importlib
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kernelrank.backends.python.arrays import arrays
from kernelrank.backends.python.cards import card_of, torch_card
from kernelrank.backends.python.case import draw_arguments
from kernelrank.backends.python.catalog import PythonCatalog, toolchain
from kernelrank.backends.python.memory import Guards
from kernelrank.backends.python.timing import GatedTimer, Synchronises, WallTimer
from kernelrank.backends.python.transport import Packed, pack
from kernelrank.collector.options import RunnerOptions
from kernelrank.collector.python_rig import INPUTS
from kernelrank.collector.python_runner import PythonSetup
from kernelrank.core.child import Child, ChildDied, ChildTimedOut, parent_connection
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.problem import Problem
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.devices.base import Card
from kernelrank.devices.discovery import find_cards

_GPU_DRIVERS = ("/dev/kfd", "/dev/nvidiactl", "/dev/dxg")
_START_SECONDS = 300
_PROBLEMS_TRIED, _CONFIGS_TRIED = 5, 4


class _Trial(NamedTuple):
    problem: Problem
    labels: list[str]


def python_setup(catalog: PythonCatalog, options: RunnerOptions, problems: Sequence[Problem]) -> PythonSetup:
    packed, described = pack(catalog), catalog.describe()
    cards, synchronises = list[Card](), False
    if not options.device.startswith("cpu") and any(Path(node).exists() for node in _GPU_DRIVERS):
        cards, synchronises = _try_it(packed, _trials(catalog, described, problems), options.timeout)
    cards = _chosen(cards, options.device)
    gpu = cards[0].kind != "cpu"
    synchronises = gpu and (synchronises if catalog.synchronises is None else catalog.synchronises)
    protocol = GatedTimer.protocol if gpu and not synchronises else WallTimer.protocol_of(gpu)
    conditions = Conditions(
        cards[0].info, toolchain(), cards[0].runtime, protocol, options.cache, INPUTS, catalog.check_digest()
    )
    cold, revision = options.cache == "cold", Revision(described, conditions)
    return PythonSetup(packed, revision, cards, synchronises, cold, options.seed, options.max_modules)


def _chosen(gpus: list[Card], choice: str) -> list[Card]:
    if choice == "auto":
        return gpus or find_cards("cpu")
    if not re.fullmatch(r"(hip|cuda)(:\d{1,4}(,\d{1,4})*)?", choice):
        return find_cards(choice)
    kind, _, ordinals = choice.partition(":")
    if not gpus or gpus[0].kind != kind:
        raise InputError(
            f"the catalog's inputs() makes no tensor on a {kind} device here: change it, or leave out --device"
        )
    wanted = sorted({int(text) for text in ordinals.split(",")}) if ordinals else range(len(gpus))
    if wanted[-1] >= len(gpus):
        raise InputError(f"there is no {kind}:{wanted[-1]}: the visible cards are 0 to {len(gpus) - 1}")
    return [gpus[i] for i in wanted]


def _trials(catalog: PythonCatalog, described: Catalog, problems: Sequence[Problem]) -> list[_Trial]:
    def trial(problem: Problem) -> _Trial:
        labels = [x for x in catalog.serving(problem) if described[x].refusal(problem) is None]
        return _Trial(problem, labels[:_CONFIGS_TRIED] if catalog.synchronises is None else labels[:1])

    own = (trial(problem) for problem in problems if problem.op == catalog.op)
    return list(islice((found for found in own if found.labels), _PROBLEMS_TRIED))


def _try_it(packed: Packed, trials: list[_Trial], timeout_s: float) -> tuple[list[Card], bool]:
    """PyTorch's cards if the inputs are on one, and whether the first config that runs waits for the GPU."""
    cards = list[Card]()
    for skipped in range(_CONFIGS_TRIED):
        child = Child(__name__)
        try:
            child.send((packed, trials, skipped))
            try:
                reply = child.receive(_START_SECONDS)
            except (ChildDied, ChildTimedOut) as error:
                raise KernelrankError(f"the catalog's inputs() ended its process or hung: {error}") from None
            if isinstance(reply, KernelrankError):
                raise reply
            cards = reply
            with suppress(ChildDied, ChildTimedOut):  # the sweep will give that config its status
                return cards, bool(cards and child.receive(timeout_s))
        finally:
            child.close()
    return cards, False


def _first_arguments(
    catalog: PythonCatalog, trials: list[_Trial]
) -> tuple[_Trial | None, tuple[object, ...]]:
    for trial in trials:
        try:
            return trial, draw_arguments(catalog, trial.problem, 0, Guards())
        except KernelrankError:
            if trial is trials[-1]:
                raise
    return None, ()


def main() -> None:
    connection = parent_connection()
    packed, trials, skipped = connection.recv()
    try:
        catalog = packed.unpack()
        trial, arguments = _first_arguments(catalog, trials)
    except KernelrankError as error:
        connection.send(error)
        return
    if trial is None or card_of(arrays(arguments).values()).kind == "cpu":
        connection.send([])
        return
    connection.send([torch_card(i) for i in range(importlib.import_module("torch").cuda.device_count())])
    synchronises = False
    for label in trial.labels[skipped:] if catalog.synchronises is None else ():
        with suppress(Exception):
            call = partial(catalog.bind(label, trial.problem), *arguments)
            call()
            try:
                GatedTimer().time(call)
            except Synchronises:
                synchronises = True
            break
    connection.send(synchronises)


if __name__ == "__main__":
    main()
