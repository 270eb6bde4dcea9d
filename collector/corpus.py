"""A corpus: seeded training shapes that a catalog serves, within a memory limit, and never held-out ones."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from kernelrank.core.errors import InputError, brief
from kernelrank.core.files import canonical_json
from kernelrank.core.progress import Progress
from kernelrank.core.records.operation import Operation
from kernelrank.core.records.problem import Problem
from kernelrank.ops import lookup, sampling
from kernelrank.ops.parse import parse_problem

Serves = Callable[[Sequence[Problem]], Iterable[bool]]

# Of what the user's own shapes leave to fill.
SHARES = {"networks": 0.3, "neighbours": 0.5, "exploration": 0.2}
BAKED_SHARE = 0.5  # beside those: a third of the whole

_BATCH = 64
# A source is spent after this many draws in a row that add nothing, or this many refusals by the catalog,
# each of which may have cost a process.
_FRUITLESS_DRAWS = 5000
_FRUITLESS_QUESTIONS = 500


@dataclass(frozen=True)
class Recipe:
    """Empty `dtypes` and `layouts` mean whichever the catalog serves. `max_bytes` limits a problem's tensors.

    `geometries` are those that kernels are built for. `plausible` is a cheap test of each draw, before the
    catalog is asked.
    """

    operation: Operation
    count: int
    seed: int = 0
    max_bytes: int = 2**30
    dtypes: Sequence[str] = ()
    layouts: Sequence[str] = ()
    geometries: Sequence[Mapping[str, int]] = ()
    plausible: Callable[[Problem], bool] = lambda problem: True


@dataclass
class Corpus:
    """`counts` is 1 for a generated problem. `sources` says how many came from where.

    `left_out` gives the reason for each of the user's own problems that is not in it.
    """

    counts: dict[Problem, int] = field(default_factory=dict)
    sources: Counter[str] = field(default_factory=Counter)
    left_out: dict[Problem, str] = field(default_factory=dict)


def _geometry(problem: Problem) -> str:
    """A problem's twin in another type has the same winners, so timing it would give a held-out one away."""
    return canonical_json({name: value for name, value in problem.fields.items() if name != "dtype"})


class _Generator:
    def __init__(
        self, recipe: Recipe, serves: Serves, held_out: Collection[Problem], known: Collection[Problem]
    ) -> None:
        self.corpus = Corpus()
        self._recipe, self._serves, self._random = recipe, serves, Random(recipe.seed)
        self._held_out, self._known = set(map(_geometry, held_out)), set(known)
        self._seen: set[Problem] = set()
        self._own: list[Problem] = []
        self._own_weights: list[float] = []
        self._anchors: list[Problem] = []  # generated problems that draw neighbours
        self._turn = 0
        self.sampler = sampler = lookup.sampler(recipe.operation)
        layouts = (recipe.layouts or sampler.layouts) if sampler.layouts else [""]
        dtypes = (recipe.dtypes or sampler.dtypes or [""]) if "dtype" in recipe.operation.fields else [""]
        self._kinds = [(dtype, layout) for dtype in dtypes for layout in layouts]
        self._asked: Counter[tuple[str, str]] = Counter()
        self._served: set[tuple[str, str]] = set()

    @property
    def has_own(self) -> bool:
        return bool(self._own)

    @property
    def only_own(self) -> bool:
        """Whether the declaration says too little to draw a problem from nothing."""
        return bool(self.sampler.lacks) or self._recipe.operation.only_names

    def _objection(self, problem: Problem) -> str | None:
        if problem.op != self._recipe.operation.name:
            return "another operation"
        if _geometry(problem) in self._held_out:
            return "held out"
        if objection := self._recipe.operation.objection(problem.fields):
            return f"not as declared ({objection})"
        variables = self._recipe.operation.bind(problem).variables
        size = variables.get("memory" if "memory" in self._recipe.operation.derived else "bytes", 0)
        if isinstance(size, int | float) and size > self._recipe.max_bytes:
            return "over the memory limit"
        return None

    def _keep(self, problem: Problem, source: str, count: int = 1) -> None:
        self.corpus.counts[problem] = count
        self.corpus.sources[source] += 1

    def _ask(self, problems: Sequence[Problem]) -> list[bool]:
        """In batches, to show progress: for a hipDNN engine each question is a process."""
        answers: list[bool] = []
        with Progress("checking your shapes", len(problems), "shapes") as progress:
            for start in range(0, len(problems), _BATCH):
                answers += self._serves(batch := problems[start : start + _BATCH])
                progress.advance(len(batch))
        return answers

    def take_own(self, own: Mapping[Problem, int]) -> None:
        """The most used first. Those that are timed already, or do not fit, still draw neighbours."""
        self._seen.update(own)
        self.corpus.left_out = {p: why for p in own if (why := self._objection(p))}
        candidates = sorted((p for p in own if p not in self.corpus.left_out), key=lambda p: -own[p])
        for problem, served in zip(candidates, self._ask(candidates), strict=True):
            if not served:
                self.corpus.left_out[problem] = "not served by the catalog"
                continue
            self._own.append(problem)
            # The root keeps one hot shape from taking every neighbour.
            self._own_weights.append(sum(self._own_weights[-1:]) + own[problem] ** 0.5)
            if problem in self._known:
                self.corpus.left_out[problem] = "timed already"
            elif len(self.corpus.counts) == self._recipe.count:
                self.corpus.left_out[problem] = "beyond the count"
            else:
                self._keep(problem, "own", own[problem])

    def _kind(self) -> dict[str, str]:
        """A type and a layout. Those that the catalog has never served are asked about less and less."""
        weights = [1 if kind in self._served else (1 + self._asked[kind] / 4) ** -2 for kind in self._kinds]
        dtype, layout = self._random.choices(self._kinds, weights)[0]
        return {name: value for name, value in (("dtype", dtype), ("layout", layout)) if value}

    def _draw(self, source: str) -> dict[str, Any]:
        random, sampler = self._random, self.sampler
        if source == "baked geometries":
            self._turn += 1
            geometry = self._recipe.geometries[self._turn % len(self._recipe.geometries)]
            return sampler.baked(random, geometry) | self._kind()
        if source != "neighbours":
            return (sampler.real if source == "networks" else sampler.free)(random) | self._kind()
        if self.only_own:
            seed = random.choices(self._own, cum_weights=self._own_weights)[0].fields
            return (
                sampler.neighbour(random, seed)
                if sampler.varies
                else sampling.scalar_neighbour(random, seed, self._own)
            )
        if self._own and random.random() < 2 / 3:
            fields = random.choices(self._own, cum_weights=self._own_weights)[0].fields
        elif self._anchors:
            fields = random.choice(self._anchors).fields
        else:
            fields = sampler.real(random) | self._kind()
        return sampler.neighbour(random, fields)

    def fill(self, source: str, wanted: int, progress: Progress) -> bool:
        """Add `wanted` problems from `source`. False if it ran dry first."""
        draws = questions = 0
        while wanted > 0 and draws < _FRUITLESS_DRAWS and questions < _FRUITLESS_QUESTIONS:
            batch: dict[Problem, tuple[str, str]] = {}
            while len(batch) < min(wanted, _BATCH) and draws < _FRUITLESS_DRAWS:
                draws += 1
                fields = self._draw(source)
                try:
                    problem = parse_problem(fields | {"op": self._recipe.operation.name})
                except InputError:  # such as a filter larger than the image that was drawn
                    continue
                if problem not in self._seen and problem not in self._known and not self._objection(problem):
                    self._seen.add(problem)
                    if self.sampler.allows(problem.fields) and self._recipe.plausible(problem):
                        batch[problem] = (
                            fields.get("dtype", ""),
                            fields.get("layout", "") if self.sampler.layouts else "",
                        )
            questions += len(batch)
            answers = self._serves([*batch]) if batch else ()
            for (problem, kind), served in zip(batch.items(), answers, strict=True):
                self._asked[kind] += 1
                if served:
                    self._served.add(kind)
                    self._keep(problem, source)
                    if source == "networks" or not self.corpus.sources["networks"]:
                        self._anchors.append(problem)
                    wanted, draws, questions = wanted - 1, 0, 0
                    progress.advance()
        return wanted <= 0


def generate(
    recipe: Recipe,
    serves: Serves,
    own: Mapping[Problem, int] | None = None,
    held_out: Collection[Problem] = (),
    known: Collection[Problem] = (),
) -> Corpus:
    """Up to `recipe.count` distinct problems: the user's `own` first, then a mix of the generated kinds.

    `serves` says of each problem whether any instance serves it. `known` problems are timed already.
    A source that runs dry passes its share on, so the corpus is short only when all have.
    """
    generator = _Generator(recipe, serves, held_out, known)
    generator.take_own(own or {})
    corpus = generator.corpus
    shares = ({"baked geometries": BAKED_SHARE} if recipe.geometries else {}) | SHARES
    if not generator.sampler.has_layers:
        del shares["networks"]
    if generator.only_own:
        if not generator.has_own:
            lacks = ", ".join(generator.sampler.lacks) or "its fields"
            raise InputError(
                f"shapes of {brief(recipe.operation.name)} can only be varied from examples: name a file of them, "
                f"or give {lacks} under `vary` or `layers` in the operation's declaration"
            )
        shares = {"neighbours": 1.0}
    first = len(corpus.counts)
    with Progress("generating shapes", recipe.count - first, "shapes") as progress:
        while shares and (missing := recipe.count - len(corpus.counts)):
            total = sum(shares.values())
            for source, share in list(shares.items()):
                wanted = min(max(round(missing * share / total), 1), recipe.count - len(corpus.counts))
                if not generator.fill(source, wanted, progress):
                    del shares[source]
    # Shuffled, so that a collection that stops early still has a fair sample. The user's own stay first.
    entries = list(corpus.counts.items())
    corpus.counts = dict(entries[:first] + Random(recipe.seed).sample(entries[first:], len(entries) - first))
    return corpus
