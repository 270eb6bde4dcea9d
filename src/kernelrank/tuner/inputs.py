"""What the cost model sees of a problem and a config."""

from collections.abc import Mapping, Sequence

import numpy as np

from kernelrank.core.expr.expressions import KERNEL, Expr, references
from kernelrank.core.expr.program import Floats, Indices, Program
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.problem import Problem
from kernelrank.features import unnamed
from kernelrank.features.definitions import guarded
from kernelrank.features.generate import definitions, plain_features, problem_values
from kernelrank.features.roles import recognise
from kernelrank.ops import lookup, tiling
from kernelrank.training.data.dataset import Singles
from kernelrank.tuner.process import Kind

_BLOCKS = "launch.blocks"
# Of the features of tiled kernels, those that do not simply grow with the problem, each with its weight. A fill
# changes the time in proportion, over a small range.
_TILING = {
    "area_per_warp": 1, "tile_area": 1, "step_bytes": 1, "blocks_per_cu": 1, "k_steps": 1,
    "fill_m": 2, "fill_n": 2, "fill_k": 2, "turn_fill": 2,
}  # fmt: skip
_LEAST_TILE = 16


class Features:
    """They suit `problems`, and others with the same fields. Sizes are in octaves, and knobs are standardised."""

    def __init__(
        self, catalog: Catalog, problems: Sequence[Problem], device: DeviceInfo, grids: bool
    ) -> None:
        catalog, bound = lookup.bind(catalog, problems)
        self._device, self._knobs = device.variables, [instance.variables for instance in catalog.instances]
        self._operation = catalog.operation
        rows = problem_values(catalog, bound)
        knobs, fields = plain_features(self._knobs), plain_features(rows)
        pairs = _pair_features(catalog, bound, device, grids)
        self.names = [*knobs, *fields, *(f"pair {name}" for name in pairs)]
        self.kinds = [Kind.KNOB] * len(knobs) + [Kind.PROBLEM] * len(fields) + [Kind.PAIR] * len(pairs)
        self._fields, self._pairs = Program(fields.values()), Program(pairs.values())
        self._weights = np.array([_TILING.get(name, 1) for name in pairs])
        each = np.arange(len(self._knobs))
        settings = Program(knobs.values()).run([{}], self._knobs, 0 * each, each)
        settings = np.where(
            (settings > 0).all(axis=0), np.log(np.abs(settings) + 1e-300), np.arcsinh(settings)
        )
        self.settings: Floats = (settings - settings.mean(axis=0)) / settings.std(axis=0).clip(1e-9)

    def of_problems(self, problems: Sequence[Problem]) -> Floats:
        each = np.arange(len(problems))
        values = self._fields.run([problem.fields for problem in problems], [{}], each, 0 * each)
        # No and yes, as 0 and 1, are then as far apart as a factor of four.
        return np.asarray(np.sign(values) * np.log2(1 + 3 * np.abs(values)))

    def of_pairs(
        self, problems: Sequence[Problem], problem: Indices, config: Indices, blocks: Floats
    ) -> Singles:
        """The columns of `names`. `blocks` is the size of each pair's grid, or NaN."""
        known = [{**one.fields, **self._device} for one in problems]
        rows = [
            known[i] | {_BLOCKS: count}
            for i, count in zip(problem, np.nan_to_num(blocks).tolist(), strict=True)
        ]
        pairs = self._pairs.run(rows, self._knobs, np.arange(len(rows)), config)
        columns = self.settings[config], self.of_problems(problems)[problem]
        return np.hstack([*columns, np.log2(pairs.clip(2**-6, 2**60)) * self._weights], dtype=np.float32)


def _pair_features(
    catalog: Catalog, problems: Sequence[Problem], device: DeviceInfo, grids: bool
) -> Mapping[str, Expr]:
    roles: dict[str, Expr] = {
        role: {"max": [guarded(f"${KERNEL}{knob}"), 1]} for role, knob in recognise(catalog).items()
    }
    names = definitions(catalog, problem_values(catalog, problems), roles)
    names.known |= {
        name: f"${name}" for name in [*device.variables, *(KERNEL + k for k in catalog.knob_names)]
    }
    own = names.define(lookup.feature_formulas(catalog))
    if grids:
        own["blocks"] = names.known["blocks"] = {"max": [f"${_BLOCKS}", 1]}
    for formulas in tiling.assumed(device.arch), tiling.TILE, tiling.GRID, tiling.PAIR:
        own |= names.define({name: text for name, text in formulas.items() if name not in own})
    found = {name: guarded(own[name]) for name in _TILING if name in own}
    if (
        "fill_m" not in found
    ):  # nothing says which knob cuts up which size, so every large knob is tried on each
        tiles = {
            KERNEL + knob
            for instance in catalog.instances
            for knob, value in instance.knobs.items()
            if isinstance(value, int) and value > _LEAST_TILE
        }
        for group in unnamed.quotients(catalog, unnamed.extents(catalog, problems)):
            found |= {
                n: expr for n, expr in group.items() if n.startswith("fill") and tiles & references(expr)
            }
    return found
