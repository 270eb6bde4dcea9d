"""Random GEMMs."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from random import Random
from typing import TYPE_CHECKING, Any

from kernelrank.ops.sampling import Fields, Sampler, aligned, between, blended, scaled

if TYPE_CHECKING:
    from numpy.random import Generator

_TOKENS = tuple(2**power for power in range(15))
# For each leading dimension, the extent that it strides across: with N, with T, and which operand says so.
_ACROSS = {"lda": ("mk", 0), "ldb": ("kn", 1), "ldc": ("mm", 0), "ldd": ("mm", 0)}
# Hidden size, feed-forward size, the width of the keys, and the vocabulary.
_TRANSFORMERS = {
    "bert-base": (768, 3072, 768, 30522),
    "bert-large": (1024, 4096, 1024, 30522),
    "gpt2-xl": (1600, 6400, 1600, 50257),
    "llama2-7b": (4096, 11008, 4096, 32000),
    "llama2-13b": (5120, 13824, 5120, 32000),
    "llama3-8b": (4096, 14336, 1024, 128256),
    "llama3-70b": (8192, 28672, 1024, 128256),
    "qwen2-7b": (3584, 18944, 512, 152064),
}


def linear_layers() -> Iterator[tuple[int, int]]:
    """The outputs and inputs of transformers' linear layers, whole and split over 2 to 8 GPUs."""
    for hidden, inner, keys, vocabulary in _TRANSFORMERS.values():
        for ways in (1, 2, 4, 8):
            for outputs in (hidden + 2 * keys, inner, vocabulary):
                yield math.ceil(outputs / ways), hidden
            for inputs in (hidden, inner):
                yield hidden, inputs // ways


@cache
def _linear_layers() -> list[tuple[int, int]]:
    return list(dict.fromkeys(linear_layers()))


class GemmSampler(Sampler):
    def real(self, random: Random) -> Fields:
        (m, k), n = random.choice(_linear_layers()), random.choice(_TOKENS)
        # Column-major, a linear layer's forward pass, its data gradient and its weight gradient.
        trans, m, n, k = random.choices([("TN", m, n, k), ("NN", k, n, m), ("NT", k, m, n)], (2, 1, 1))[0]
        return {"m": m, "n": n, "k": k, "trans": trans}

    def neighbour(self, random: Random, fields: Mapping[str, Any]) -> Fields:
        moved = {name: value for name, value in fields.items() if name not in _ACROSS}
        return moved | {
            name: scaled(random, moved[name]) for name in random.sample("mnk", random.randint(1, 3))
        }

    def free(self, random: Random) -> Fields:
        sizes = {name: aligned(random, between(random, 8, 16384)) for name in "mnk"}
        batch = 1 if random.random() < 0.8 else between(random, 2, 256)
        return sizes | {"batch": batch, "trans": random.choice(("NN", "NT", "TN", "TT"))}

    def blend(self, fields: Fields, other: Fields, jittered: bool, random: "Generator") -> None:
        moved = {name: blended(fields[name], other[name], jittered, random) for name in "mnk"}
        for name, (extents, operand) in _ACROSS.items():
            if name in fields:  # it keeps its padding
                extent = extents[fields["trans"][operand] == "T"]
                fields[name] = max(1, fields[name] + moved[extent] - fields[extent])
        fields |= moved
