"""How a fit views a problem as tiled products: as the operation's declaration does, or as the times suggest."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from kernelrank.core.expr.expressions import Expr
from kernelrank.features import launch, unnamed
from kernelrank.features.generate import cross_features
from kernelrank.features.grids import launched_blocks
from kernelrank.ops import lookup, tiling
from kernelrank.ops.parse import has_parser
from kernelrank.training.data.dataset import Dataset
from kernelrank.training.ranker.launch_search import CostModel, Search
from kernelrank.training.ranker.recorded import resources
from kernelrank.training.ranker.roofline import time_unit

_FEWEST_CASES, _MOST_FIELDS = 12, 8
_CLEARLY_BETTER = 0.75  # the share of a declared launch's error below which a found one replaces it
_USUAL_OCCUPANCY = 4

log = logging.getLogger(__name__)


class View(NamedTuple):
    """`names` replace or add to the declared features. `error` is the cost model's, if the times gave the launch."""

    names: dict[str, Expr]
    roles: dict[str, str]
    error: float | None = None


def choose_view(data: Dataset, roles: Mapping[str, str], seed: int) -> View:
    """An operation with a parser of its own keeps its view, and any other does if that explains its times."""
    catalog, declared = data.catalog, View(resources(data.catalog), dict(roles))
    fields = unnamed.size_fields(catalog, data.problems)
    if has_parser(catalog.op) or not fields or len(set(data.ids)) < _FEWEST_CASES:
        return declared
    sample = data.problems[:: len(data) // 200 + 1]
    guessed = unnamed.with_resources(catalog, roles)
    own = cross_features(catalog, sample, data.devices, roles, None, declared.names)
    known = cross_features(catalog, sample, data.devices, guessed, None, declared.names)
    if (model := CostModel.of(data, known["cus"], known.get("occupancy", _USUAL_OCCUPANCY), seed)) is None:
        return declared

    stated = lookup.describe(catalog.op, catalog.operation).features
    blocks = own.get("blocks") if "blocks" in stated else None
    if all(instance.blocks is not None for instance in catalog.instances):
        blocks = launched_blocks(catalog, sample, None)
    spare = [k for k in unnamed.tile_knobs(catalog) if k not in (roles.get("warps"), roles.get("stages"))]
    shares = unnamed.split_knobs(catalog, spare)
    # A split only rescales an instance's steps, so once the grid is known the times cannot show it.
    shares = ["", *shares] if blocks is None else launch.stated_factors(blocks, shares)[:1] or [""]
    search = Search(model, fields[:_MOST_FIELDS], spare, shares, blocks)
    found = search.run()
    if not (found.grid or found.loop) and blocks is None:
        log.info("no count of blocks or steps from the fields and knobs explains these times")
        return declared
    error, names = search.errors[found], launch.view(found, blocks)
    if "blocks" in own and "k_steps" in own:
        # Where knobs' names say nothing, a declaration lacks some of its features and has no head start.
        share = _CLEARLY_BETTER if stated.keys() <= own.keys() else 1
        if error >= share * model.error(*model.values([own["blocks"], own["k_steps"]])):
            return declared
    elif not {*tiling.SIDES} <= stated.keys():
        names = {name: expr for name, expr in names.items() if name not in stated or name not in own}
    if not (data.variable("flops") > 0).all() or not (data.variable("bytes") > 0).all():
        names["roofline_ns"] = time_unit(data, launch.view(found, blocks))
    parts = {"tile_m": "tile_m", "tile_n": "tile_n", "tile_k": "step", "split_k": "splits"}
    used = {
        role: knob
        for role, name in parts.items()
        for knob in spare
        if names.get(name) == launch.knob_value(knob)
    }
    used |= {role: knob for role, knob in roles.items() if role not in parts}
    return View(declared.names | names, unnamed.with_resources(catalog, used), error)
