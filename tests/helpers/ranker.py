"""Made-up timings for the ranker's tests. The times come from a formula and describe no real device."""

import json
import math

import numpy as np

from kernelrank.cli.main import main
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.catalog import Catalog, Instance
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.measurement import Measurement, Status
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.records.trees import Ensemble
from kernelrank.core.store.rows import to_table
from kernelrank.models.model import Model
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.loading import from_rows

DEVICE = DeviceInfo("Test GPU", "gfx950", 64)


def gemm(m, n=64, k=64, dtype="fp16"):
    return parse_problem({"op": "gemm", "dtype": dtype, "m": m, "n": n, "k": k})


def gemms(count, seed=0, dtype="fp16"):
    sides = 8 * np.rint(2 ** np.random.default_rng(seed).uniform(1, 9, (count, 3))).astype(int)
    return list(dict.fromkeys(gemm(*row, dtype) for row in sides.tolist()))


def tiled(names=("tile_m", "tile_n"), sizes=(16, 32, 64, 128)):
    instances = [Instance(f"t{m}x{n}", dict(zip(names, (m, n), strict=True))) for m in sizes for n in sizes]
    return Catalog("tiled", "gemm", tuple(instances))


def lettered(labels="abc", **fields):
    return Catalog(
        "letters", "gemm", tuple(Instance(x, {"number": i}) for i, x in enumerate(labels)), **fields
    )


def formula_us(problem, instance, cus=64):
    """Big tiles load less for each product, and small ones fill more CUs."""
    (m, n, k), (tile_m, tile_n) = (problem.fields[x] for x in "mnk"), list(instance.knobs.values())[:2]
    turns = math.ceil(math.ceil(m / tile_m) * math.ceil(n / tile_n) / cus)
    return 2 + turns * k * (tile_m * tile_n + 48 * (tile_m + tile_n)) / 4e5


def revision_of(catalog, device=DEVICE, **conditions):
    return Revision(catalog, Conditions(device, **conditions))


def swept(catalog, problems, device=DEVICE):
    """Every instance on every problem."""
    return [
        Measurement(p.key, i.label, Status.OK, formula_us(p, i, device.cu_count))
        for p in problems
        for i in catalog.instances
    ]


def listed(outcomes, **fields):
    """Rows from `{problem: {label: time or status, or a list of those}}`."""
    return [
        Measurement(
            problem.key, label, *((x, None) if isinstance(x, Status) else (Status.OK, float(x))), **fields
        )
        for problem, row in outcomes.items()
        for label, outcome in row.items()
        for x in (outcome if isinstance(outcome, list) else [outcome])
    ]


def dataset(catalog, rows, device=DEVICE):
    return from_rows([(revision_of(catalog, device), to_table(rows))])


def stored(store, catalog, rows, device=DEVICE, **conditions):
    revision = revision_of(catalog, device, **conditions)
    store.add(revision)
    store.append(revision.id, to_table(rows, run="sweep-1"))
    return revision.id


def picking(catalog, condition, trained_on=(), revisions=()):
    """A model that puts first the instances for which `condition` holds."""
    ints = [np.array(a, dtype=np.int32) for a in ([0], [0, -1, -1], [1, -1, -1], [2, -1, -1])]
    trees = Ensemble(ints[0], ints[1], np.array([0.5, 0.0, 1.0]), ints[2], ints[3])
    seen = None if trained_on is None else frozenset(problem.id for problem in trained_on)
    return Model(catalog, {"wanted": parse(condition)}, trees, tuple(revisions), (DEVICE,), trained_on=seen)


class InProcess:
    """Runs commands without a new interpreter, which would spend seconds importing LightGBM for each."""

    def __init__(self, capsys, store):
        self._capsys, self._store = capsys, store

    def __call__(self, *args, code=0):
        status = main([*map(str, args), "--store", str(self._store.root)])
        printed = self._capsys.readouterr()
        assert status == code, printed.out + printed.err
        return printed

    def json(self, *args, code=0):
        return json.loads(self(*args, "--json", code=code).out)

    def error(self, *args, code=2):
        (line,) = [x for x in self(*args, code=code).err.splitlines() if x.startswith("error:")]
        return line
