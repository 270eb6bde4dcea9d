"""Whether a node is fit to collect on, found out in seconds."""

import math
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from kernelrank.backends.compiled.build import build
from kernelrank.backends.compiled.builtin import builtin_path
from kernelrank.backends.compiled.lookup import check_exists, open_built
from kernelrank.backends.compiled.spec.catalog_file import read_catalog_file
from kernelrank.backends.compiled.targets import find_target
from kernelrank.backends.lookup import split
from kernelrank.collector.device_runner import DeviceSetup
from kernelrank.collector.doctor.readings import HOST_DELAY_US, WORK_RATIO, Readings
from kernelrank.collector.doctor.users import other_users
from kernelrank.collector.sweep import SLOW_RATIO
from kernelrank.core.child import Child, ChildDied, ChildTimedOut
from kernelrank.core.errors import InputError, KernelrankError
from kernelrank.core.files import cache_dir, write_bytes
from kernelrank.core.records.device import names_product
from kernelrank.core.records.plan import Tensor
from kernelrank.core.store.store import Store
from kernelrank.devices.base import Card
from kernelrank.devices.discovery import find_cards

OK, WARNING, FAILED = "ok", "warning", "failed"

_ANSWER_S = 180
_MOST_DRIFT = 0.05  # the race tells 2% apart, and interleaves its launches against slower changes
_WINDOWS = 4
_UNBLOCK = "unset HIP_LAUNCH_BLOCKING, AMD_SERIALIZE_KERNEL and CUDA_LAUNCH_BLOCKING, and stop any profiler"
_LEAST_FREE_BYTES = 2**30  # ten million rows take a few hundred megabytes


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: str
    text: str
    card: str = ""


def examine(device: str, catalog: str | None, store: Store, seconds: float) -> Iterator[Finding]:
    """Without a `catalog`, only the collector's own few kernels are built."""
    if catalog is not None:
        if split(catalog)[1:] or ".py:" in catalog:
            raise InputError(
                "doctor can test only with a compiled catalog: name one of those, or leave out --catalog"
            )
        check_exists(catalog)  # a mistyped name is no fault of the node
    yield check_store(store)
    try:
        cards = find_cards(device)
    except InputError:
        raise
    except KernelrankError as error:
        yield Finding("runtime", FAILED, str(error))
        return
    yield Finding("runtime", OK, f"{cards[0].kind}: {cards[0].runtime}")
    yield _check_cards(cards)
    yield from map(_check_users, cards)
    try:
        folders = {arch: _build(catalog, arch) for arch in {card.info.arch for card in cards}}
    except KernelrankError as error:
        yield Finding("kernels", FAILED, str(error))
        return
    yield Finding("kernels", OK, f"{catalog or 'the probe'} is built for {', '.join(sorted(folders))}")
    # All at once, as a collection loads them: that is when power and cooling run short.
    children = {card: Child("kernelrank.collector.doctor.readings") for card in cards}
    with ThreadPoolExecutor(len(cards)) as pool:
        try:
            for card, child in children.items():
                child.send((DeviceSetup(folders[card.info.arch], [card]), card, seconds))
            answers = dict(zip(cards, pool.map(lambda c: _answer(children[c], seconds), cards), strict=True))
        finally:
            for child in children.values():
                child.kill()
    for child in children.values():
        child.close()
    yield from card_findings({str(card): answer for card, answer in answers.items()})


def check_store(store: Store) -> Finding:
    """It writes as a worker does, in the nearest folder that exists, and leaves nothing behind."""
    root = store.root.absolute()
    folder = next(path for path in (root / "datasets", root, *root.parents) if path.exists())
    trial = folder / f".doctor-{secrets.token_hex(4)}"
    try:
        write_bytes(trial, bytes(2**16))
        trial.unlink()
    except KernelrankError as error:
        return Finding("store", FAILED, str(error).replace(str(trial), f"in {folder}"))
    free = shutil.disk_usage(folder).free
    text = f"{store.root} can be written, with {free / 2**30:,.1f} GiB free"
    if free < _LEAST_FREE_BYTES:
        return Finding("store", WARNING, f"{text}: free some space, or name another --store")
    return Finding("store", OK, text)


def _check_cards(cards: Sequence[Card]) -> Finding:
    kinds = Counter(str(card.info) for card in cards)
    text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    if len(kinds) > 1:
        return Finding("cards", FAILED, f"{text}: their timings cannot be pooled, so choose with --device")
    if not names_product(cards[0].info.name):
        fix = "update libdrm's amdgpu.ids, and in a container mount /sys"
        return Finding("cards", WARNING, f"{text}: neither ROCm nor the PCI id names the product, so {fix}")
    return Finding("cards", OK, text)


def _check_users(card: Card) -> Finding:
    if (users := other_users(card)) is None:
        return Finding(
            "users",
            WARNING,
            "the driver does not show who else uses it: check that no other job does",
            str(card),
        )
    if users:
        return Finding(
            "users", WARNING, f"{', '.join(users[:4])}: shared hardware gives noisy timings", str(card)
        )
    return Finding("users", OK, "nothing else uses it", str(card))


def _build(catalog: str | None, arch: str) -> Path:
    if catalog is not None:
        return open_built(catalog, arch).folder
    # Every build includes the checking kernels, so the least catalog has just one of those as its instance.
    target = find_target(arch)
    checks = read_catalog_file(builtin_path("checks", target))
    least = checks.catalog.subset(["checksum"])
    file = replace(checks, catalog=least, references=least, tensors={"data": Tensor((), '"fp32"', True)})
    return build(file, target, cache_dir() / "built" / f"doctor-{arch}").built.folder


def _answer(child: Child, seconds: float) -> Readings | str:
    try:
        answer = child.receive(seconds + _ANSWER_S)
    except ChildTimedOut:
        return f"no answer in {seconds + _ANSWER_S:g} s"
    except ChildDied as error:
        return str(error)
    return str(answer) if isinstance(answer, Exception) else Readings(**answer)


def card_findings(answers: Mapping[str, Readings | str]) -> Iterator[Finding]:
    """Each card's readings, or why there are none."""
    probes = {card: [t for t in a.probes if t > 0] for card, a in answers.items() if isinstance(a, Readings)}
    best_us = min((median(times) for times in probes.values() if times), default=math.inf)
    for card, answer in answers.items():
        if isinstance(answer, str):
            yield Finding("probe", FAILED, f"{answer}: leave this card out with --device", card)
            continue
        times = probes[card]
        if times and (ratio := median(times) / best_us) > SLOW_RATIO:
            yield Finding(
                "probe",
                WARNING,
                f"{ratio:.1f} times slower than the best card, so its rows will be flagged slow-device",
                card,
            )
        else:
            yield Finding(
                "probe", OK, "right result" + (f" in {median(times):,.1f} us" if times else ""), card
            )
        yield Finding("timer", *_timer_finding(answer), card)
        if len(times) >= _WINDOWS:
            size = len(times) // _WINDOWS
            levels = [median(times[i * size : (i + 1) * size]) for i in range(_WINDOWS)]
            drift = max(levels) / min(levels) - 1
            text, steady = f"its time moved by {drift:.1%} over {len(times):,} probes", drift <= _MOST_DRIFT
            yield Finding(
                "drift",
                OK if steady else WARNING,
                text if steady else f"{text}: check clocks and cooling",
                card,
            )


def _timer_finding(readings: Readings) -> tuple[str, str]:
    groups = readings.small, readings.large, readings.delayed
    small, large, delayed = ([t for t in group if t > 0] for group in groups)
    taken, good = sum(map(len, groups)), len(small) + len(large) + len(delayed)
    lost = f"{taken - good} of {taken} readings are zero, negative or missing"
    if not (small and large and delayed):
        return FAILED, f"{lost}: {_UNBLOCK}, then check the driver"
    if sum(large) > 1.02 * readings.wall_us:
        return (
            FAILED,
            f"it counts {sum(large):,.0f} us in {readings.wall_us:,.0f} us of host time: check the driver",
        )
    if min(delayed) - min(small) > max(HOST_DELAY_US / 2, min(small)):
        return FAILED, f"it counts the host's delays: {_UNBLOCK}"
    ratio = min(large) / min(small)
    text = f"{WORK_RATIO} times the work reads {ratio:.1f} times as long"
    if not WORK_RATIO / 2 <= ratio <= WORK_RATIO * 3:
        return WARNING, f"{text}: check that the card is idle"
    if good < taken:
        return WARNING, f"{lost}: collect takes those again"
    return OK, f"{text}, and the host's delays are not counted"
