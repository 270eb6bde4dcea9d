"""A stand-in for rocKE's conv dispatcher, written from its types. Its kernels serve 1x1 dgrad alone."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class ConvGroupedRequest:
    N: int
    C: int
    K: int
    Hi: int
    Wi: int
    Y: int
    X: int
    arch: str
    G: int = 1
    stride_h: int = 1
    stride_w: int = 1
    pad_h: int = 0
    pad_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    dtype: str = "fp16"
    layout: str = "NHWC"
    direction: str = "fwd"
    Di: int | None = None
    Z: int | None = None
    stride_d: int | None = None
    pad_d: int | None = None
    dilation_d: int | None = None
    op: str = "conv_grouped"
    algorithm: str = "auto"
    spec_id: str = "auto"

    def normalized(self):
        return asdict(self)


@dataclass(frozen=True)
class Identity:
    tile_m: int
    vector_size_c: int
    knobs: str = ""
    split_k: int = 1


@dataclass(frozen=True)
class Spec:
    name: str
    identity: Identity
    block: tuple = (256, 1, 1)
    helpers: tuple = ()
    direction = "dgrad"


@dataclass(frozen=True)
class Candidate:
    name: str
    priority: int
    admits: Callable
    select_spec: Callable
    algorithm: str = "implicit_gemm"
    abi_version: str = "v1"
    build: Callable | None = None


class Registry:
    def __init__(self, candidates):
        self._candidates = tuple(sorted(candidates, key=lambda c: (c.priority, c.name)))

    def for_arch(self, arch):
        return self._candidates if arch == "gfx950" else ()

    def select(self, request, *, ranker=None):
        admitted = tuple(c for c in self._candidates if c.admits(request)[0])
        ranked = tuple(ranker(request, admitted)) if ranker else admitted
        if not ranked or not {c.name for c in ranked} <= {c.name for c in admitted}:
            raise ValueError("the ranker gave no candidate, or a foreign one")
        return ranked[0]


@dataclass(frozen=True)
class Step:
    identity: Identity
    grid: tuple
    block: tuple
    signature: tuple = ({"name": "A", "type": "ptr"},)


@dataclass(frozen=True)
class Plan:
    steps: tuple
    sub_gemm_table: tuple
    workspaces: dict = field(default_factory=dict)

    def values(self, step, ptrs, sizes):
        return {name: (ptrs[name], sizes[name]) for name in ("dy", "w", "dx", "sub_gemms")}


PLANNING_S = 0.2


def launch_plan_for(request, spec):
    time.sleep(PLANNING_S)
    return Plan((Step(spec.identity, (1, 1, 1), spec.block),), (request.C, request.K))


def _candidate(spec, priority):
    def admits(request):
        return request.C % spec.identity.vector_size_c == 0, "C is no multiple of the vector"

    return Candidate(spec.name, priority, admits, lambda request: spec)


SPECS = [
    Spec("m64_v1", Identity(64, 1, '{"waves": 2}')),
    Spec("m128_v8", Identity(128, 8)),
    Spec("m32_v1", Identity(32, 1, split_k=2)),
]
CONV_DGRAD_REGISTRY = Registry(_candidate(spec, priority) for priority, spec in enumerate(SPECS))
