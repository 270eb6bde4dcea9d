"""Random convolutions."""

from collections.abc import Mapping
from random import Random
from typing import TYPE_CHECKING, Any

from kernelrank.ops.conv.networks import NETWORKS, network_layers
from kernelrank.ops.sampling import FROM_OTHER, Fields, Sampler, aligned, between, blended, jitter, scaled

if TYPE_CHECKING:
    from numpy.random import Generator

# The fields in which AMD's engines record the geometry that a kernel is built for.
_BAKED = (
    "cpg",
    "kpg",
    *(f"{name}_{axis}" for name in ("filter", "stride", "pad", "dilation") for axis in "dhw"),
)

_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


def _batch(random: Random) -> int:
    return random.choice(_BATCHES) if random.random() < 0.7 else between(random, 1, 256)


class ConvSampler(Sampler):
    layouts = ("NHWC", "NCHW")
    baked_fields = _BAKED

    def real(self, random: Random) -> Fields:
        layers = network_layers(random.choice(NETWORKS))
        return vars(random.choice(layers)) | {"n": random.choice(_BATCHES)}

    def neighbour(self, random: Random, fields: Mapping[str, Any]) -> Fields:
        """Filter, stride, padding and the kind of grouping stay."""
        moved = dict(fields)
        changes = random.sample(("batch", "channels", "extents"), random.randint(1, 3))
        if "batch" in changes:
            moved["n"] = _batch(random)
        if "extents" in changes:
            scale, aspect = 2 ** random.uniform(-1, 1), random.choice((1, 1, 1, 0.75, 1.33, 2))
            *others, width = (extent * scale for extent in moved["input"])
            moved["input"] = [max(round(extent), 1) for extent in (*others, width * aspect)]
        if "channels" in changes:
            c, k, groups = moved["c"], moved["k"], moved["groups"]
            if groups > 1:
                more = max(scaled(random, groups), 2)
                moved |= {"groups": more, "c": c // groups * more, "k": k // groups * more}
            else:  # an image's few channels are a fact of the input
                moved["c"] = c if c < 8 else scaled(random, c)
                moved["k"] = moved["c"] if c == k and random.random() < 0.5 else scaled(random, k)
        return moved

    def free(self, random: Random) -> Fields:
        rank = random.choices((1, 2, 3), (1, 18, 1))[0]
        side = between(random, 4, (8192, 320, 96)[rank - 1])
        extents = [
            side if random.random() < 0.7 else between(random, side / 2, side * 2) for _ in range(rank)
        ]
        size = random.choices((1, 2, 3, 4, 5, 7, 9, 11), (30, 3, 35, 3, 12, 10, 4, 3))[0]
        window = [size if random.random() < 0.9 else random.choice((1, 3, 5, 7)) for _ in range(rank)]
        dilation = random.choices((1, 2, 3, 4), (88, 7, 2, 3))[0] if size > 1 else 1
        padded = random.random() < 0.8
        grouping = random.choices(("dense", "grouped", "depthwise"), (6, 2, 2))[0]
        c, k, groups = aligned(random, between(random, 3, 2048)), aligned(random, between(random, 8, 2048)), 1
        if grouping == "depthwise":
            groups = c = k
            k *= random.choices((1, 2), (19, 1))[0]
        elif grouping == "grouped":
            groups = random.choice((2, 3, 4, 8, 16, 32, 64))
            c, k = (groups * aligned(random, max(total / groups, 2)) for total in (c, k))
        return {
            "n": _batch(random),
            "c": c,
            "k": k,
            "groups": groups,
            "input": extents,
            "filter": window,
            "stride": [random.choices((1, 2, 3, 4), (66, 28, 2, 4))[0]] * rank,
            "pad": [dilation * (f - 1) // 2 * padded for f in window],
            "dilation": [dilation] * rank,
        }

    def baked(self, random: Random, geometry: Mapping[str, int]) -> Fields:
        """A real layer's sizes around a geometry that some kernel is built for."""
        rank = 3 if geometry.get("filter_d", 1) > 1 else 2
        layer = self.real(random)
        while len(layer["input"]) != rank:
            layer = self.real(random)
        layer = self.neighbour(random, layer)
        for name in ("filter", "stride", "dilation", "pad"):
            if name == "pad":
                layer[name] = [
                    d * (f - 1) // 2 for f, d in zip(layer["filter"], layer["dilation"], strict=True)
                ]
            axes = zip("dhw"[-rank:], layer[name], strict=True)
            layer[name] = [geometry.get(f"{name}_{axis}", value) for axis, value in axes]
        if width := geometry.get("cpg") or geometry.get("kpg"):
            groups = max(max(layer["c"], layer["k"]) // width, 1)
            layer |= {"groups": groups} | {name: groups * geometry.get(f"{name}pg", width) for name in "ck"}
        return layer

    def blend(self, fields: Fields, other: Fields, jittered: bool, random: "Generator") -> None:
        fields["n"] = jitter(other["n"], 0.6, random) if jittered else other["n"]
        if random.random() < FROM_OTHER and len(other["input"]) == len(fields["input"]):
            fields["input"] = other["input"]
        if jittered and random.random() < 0.6:
            factor = 2 ** random.normal(0, 0.3)
            fields["input"] = [max(1, round(extent * factor)) for extent in fields["input"]]
        if (groups := fields["groups"]) > 1:
            fields["groups"] = max(
                2, blended(groups, max(1, other["c"] * groups // fields["c"]), jittered, random)
            )
            fields |= {name: fields[name] // groups * fields["groups"] for name in "ck"}
        else:
            fields |= {name: blended(fields[name], other[name], jittered, random) for name in "ck"}
