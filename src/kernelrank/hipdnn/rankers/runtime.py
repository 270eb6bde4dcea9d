"""Which of an engine's rankers hipDNN loads, which it disables and why, and which one decides."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

from kernelrank.core.errors import InputError, brief
from kernelrank.core.expr.expressions import KERNEL, references
from kernelrank.hipdnn.descriptors.engine import DEFAULT_ARCH, Engine
from kernelrank.hipdnn.descriptors.tree import RANKER_ROLE, Descriptor, parse_revision
from kernelrank.hipdnn.descriptors.uhd import (
    SEMANTICS_REVISION,
    TFLOPS,
    Uhd,
    features_hash,
    parse_uhd,
    stated_metric,
)
from kernelrank.hipdnn.rankers import gbdt

ESTIMATOR_ROLE = "predict_engine"
TIME = "time"
PRIORITY = "priority"  # bound for every kernel, though it is no knob


class Cause(StrEnum):
    """The first three are faults of the ranker's own files. The others come from a change around it."""

    FILE = "file"
    FEATURES_HASH = "features-hash"
    ARTIFACT = "artifact"
    ENGINE_ID = "engine-id"
    REVISION = "revision"
    MATCHERS = "matchers"
    SEMANTICS = "semantics"
    KNOB = "knob"
    METRIC = "metric"
    ARCH = "arch"
    SLOT = "slot"
    SELECTOR = "selector"


DAMAGE = (Cause.FILE, Cause.FEATURES_HASH, Cause.ARTIFACT)


class Fault(NamedTuple):
    cause: Cause
    text: str


@dataclass(frozen=True)
class Ranker:
    """An entry of the UED's list for `role`, under the key `arch`. Any fault disables it."""

    id: str
    arch: str
    metric: str | None = None  # None if the UHD cannot be found
    uhd: Uhd | None = None
    model: gbdt.Gbdt | None = None
    size: int = 0
    faults: tuple[Fault, ...] = ()
    role: str = RANKER_ROLE

    def __str__(self) -> str:
        kind = "ranker" if self.role == RANKER_ROLE else f"{self.role} model"
        if self.uhd is None:
            return f"{kind} {self.id}"
        return f"{self.uhd.adapter} {kind} {self.id} ({self.metric or 'no metric'}, for {self.arch})"


def is_generic(arch: str) -> bool:
    """A pack may name a target such as `gfx11-generic`, but a model's key must be the device's own name."""
    return arch.endswith("-generic")


def load_rankers(
    engine: Engine, semantics: int | None = SEMANTICS_REVISION, role: str = RANKER_ROLE
) -> list[Ranker]:
    """As a build at the feature semantics revision `semantics` loads them. With None, any revision passes."""
    rankers = []
    for arch, ids in engine.bindings(role).items():
        listed = [replace(load_ranker(engine, wanted, arch, semantics), role=role) for wanted in ids]
        uses = Counter(ranker.metric for ranker in listed)
        for ranker in listed:
            if ranker.metric is not None and uses[ranker.metric] > 1:
                text = (
                    f"another ranker for {arch} has the same metric ({ranker.metric or 'none'}): unlist one"
                )
                ranker = replace(ranker, faults=(*ranker.faults, Fault(Cause.METRIC, text)))
            if engine.slot and role == RANKER_ROLE and ranker.metric:
                text = "it names a metric, which in a slot makes hipDNN drop the whole engine: ship again"
                ranker = replace(ranker, faults=(*ranker.faults, Fault(Cause.SLOT, text)))
            rankers.append(ranker)
    return rankers


def load_ranker(engine: Engine, wanted: str, arch: str, semantics: int | None = None) -> Ranker:
    try:
        descriptor = engine.tree.find("uhd", wanted, engine.ued)
    except InputError as error:
        return Ranker(wanted, arch, faults=(Fault(Cause.FILE, str(error)),))
    ranker = Ranker(wanted, arch, stated_metric(descriptor))
    try:
        uhd = parse_uhd(descriptor, len(engine.tree.read(descriptor.path)))
    except InputError as error:
        return replace(ranker, faults=(Fault(Cause.FILE, f"{descriptor.path} is invalid: {error}"),))
    faults = [*_binding_faults(engine, uhd, arch, semantics)] if uhd.signature else []
    if is_generic(arch):
        text = f"its key {arch} is no device's own name, so it never matches: list it under {DEFAULT_ARCH}"
        faults.append(Fault(Cause.ARCH, text))
    model, size = _artifact(engine, uhd, faults)
    return replace(ranker, uhd=uhd, model=model, size=size, faults=tuple(faults))


def candidates(rankers: list[Ranker], arch: str, metric: str = TFLOPS) -> list[Ranker]:
    """The rankers that a request tries, in order. A disabled one for `arch` still hides the default one."""
    tried = []
    for wanted in dict.fromkeys((metric, "", TFLOPS)):
        alike = [ranker for ranker in rankers if ranker.metric == wanted]
        tried += [r for r in alike if r.arch == arch] or [r for r in alike if r.arch == DEFAULT_ARCH]
    return tried


def decide(rankers: list[Ranker], arch: str, metric: str = TFLOPS) -> tuple[Ranker | None, str]:
    """The ranker that orders a request, or None for declared order, and why."""
    tried = candidates(rankers, arch, metric)
    chosen = next((ranker for ranker in tried if not ranker.faults), None)
    if not metric:  # as in a slot
        return chosen, "it passes every rule" if chosen else "no ranker is listed that loads"
    if chosen is not None and chosen.metric == metric:
        return chosen, f"it has the requested metric, {metric}, and passes every rule"
    state = (
        "is disabled" if any(ranker.metric == metric for ranker in tried) else "is not listed or not found"
    )
    return chosen, f"a {metric} ranker {state}" + (
        "" if chosen else ", and there is no other to fall back on"
    )


def trained_against(engine: Engine, arch: str, semantics: int) -> dict[str, Any]:
    def link(descriptor: Descriptor) -> dict[str, str]:
        return {"id": descriptor.id, "revision": descriptor.revision}

    return {
        "ued": link(engine.ued),
        "kmd": link(engine.kmd),
        **({"slot": engine.slot} if engine.slot else {}),
        "umd": [link(matcher) for _, matcher in sorted(engine.matchers(arch).items())],
        "feature_semantics_revision": semantics,
    }


def knobs_read(signature: Any) -> list[str]:
    names = (name.removeprefix(KERNEL) for name in references(list(signature)) if name.startswith(KERNEL))
    return sorted({name.partition("[")[0] for name in names})


def _link_faults(link: Mapping[str, str], current: Descriptor) -> Iterator[Fault]:
    kind, (major, minor) = current.kind.upper(), parse_revision(link["revision"]) or (0, 0)
    now_major, now_minor = parse_revision(current.revision) or (0, 0)
    if link["id"].lower() != current.id:
        cause = Cause.ENGINE_ID if kind == "UED" else Cause.REVISION
        yield Fault(
            cause, f"it was trained against {kind} {link['id']}, which is now {current.id}: ship again"
        )
    elif major != now_major or minor > now_minor:
        text = f"it was trained against revision {link['revision']} of {current.path}, now {current.revision}"
        yield Fault(Cause.REVISION, text + ": ship again")


def _slot_faults(engine: Engine, uhd: Uhd) -> Iterator[Fault]:
    if (slot := uhd.trained_against.get("slot", "")) != engine.slot:
        yield Fault(
            Cause.SLOT, f"it was trained for {f'the slot {brief(slot)}' if slot else 'no slot'}: ship again"
        )
    if engine.slot and any(name.startswith("ws.") for name in references(list(uhd.signature))):
        yield Fault(Cause.SLOT, "it reads $ws values, which a slot's ranker may not: train without them")


def _catalog_faults(engine: Engine, uhd: Uhd, arch: str) -> Iterator[Fault]:
    against, used = uhd.trained_against, engine.matchers()
    yield from _slot_faults(engine, uhd)
    yield from _link_faults(against["kmd"], engine.kmd)
    recorded = {link["id"].lower(): link for link in against["umd"]}
    for matcher, link in recorded.items():
        if matcher in used:
            yield from _link_faults(link, used[matcher])
        else:
            yield Fault(Cause.MATCHERS, f"it names the matcher {matcher}, which no pack uses: ship again")
    for matcher in sorted(engine.matchers(arch).keys() - recorded.keys()):
        yield Fault(Cause.MATCHERS, f"it does not name the matcher {matcher}, which a pack uses: ship again")


def _binding_faults(engine: Engine, uhd: Uhd, arch: str, semantics: int | None) -> Iterator[Fault]:
    against = uhd.trained_against
    yield from _link_faults(against["ued"], engine.ued)
    if "kmds" not in against:  # which a model of a whole slotted engine has, and one slot cannot judge
        yield from _catalog_faults(engine, uhd, arch)
    stamped = against.get("feature_semantics_revision", 1)
    if type(stamped) is not int or semantics not in (stamped, None):
        text = (
            f"its feature_semantics_revision is {brief(stamped)} and hipDNN's is taken to be {semantics or 1}"
        )
        yield Fault(Cause.SEMANTICS, text + ": ship again, or name your build's with --semantics-revision")
    if hidden := [name for name in knobs_read(uhd.signature) if name not in (*engine.knobs, PRIORITY)]:
        text = f"it reads kernel fields that are not knobs in {engine.ued.path}: {', '.join(hidden)}"
        yield Fault(Cause.KNOB, text + ". List them there, or train on an import made with --descriptors")
    stated, actual = uhd.descriptor.data.get("features_hash"), features_hash(uhd.signature, uhd.encoding)
    if stated != actual:
        text = f"{uhd.descriptor.path} states features_hash {brief(stated)}, but its features give {actual}"
        yield Fault(Cause.FEATURES_HASH, text + ": restore it, or ship again")


def _artifact(engine: Engine, uhd: Uhd, faults: list[Fault]) -> tuple[gbdt.Gbdt | None, int]:
    if (path := uhd.artifact) is None:
        return None, 0

    def fail(text: str, cause: Cause = Cause.ARTIFACT) -> None:
        faults.append(Fault(cause, f"{path} {text}: restore it, or ship again"))

    if not engine.tree.exists(path):
        fail("is missing")
        return None, 0
    data = engine.tree.read(path)
    try:
        model = gbdt.decode(data)
    except InputError as error:
        fail(f"is a damaged FlatBuffer ({error})")
        return None, len(data)
    if uhd.artifact_hash not in ("", hashlib.sha256(data).hexdigest()):
        fail("is damaged or was replaced, for its SHA-256 is not the hash in its UHD")
    if model.features_hash != uhd.descriptor.data.get("features_hash"):
        fail(f"has another features_hash ({brief(model.features_hash)}) than its UHD", Cause.FEATURES_HASH)
    if model.feature_count != len(uhd.signature):
        fail(f"has num_features {model.feature_count} where its UHD lists {len(uhd.signature)}")
    return model, len(data)
