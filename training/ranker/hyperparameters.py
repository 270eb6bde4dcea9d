"""How large a fit is. Everything follows from the size of the data and from the user's limit on nodes."""

import math
from dataclasses import dataclass, replace

from kernelrank.core.errors import InputError
from kernelrank.training.ranker.network import BROAD, LEADERS, Batch

FEWEST_NODES = 100

_MOST_NEIGHBOURS = 9000


def _clip(value: float, least: int, most: int) -> int:
    return int(min(max(value, least), most))


@dataclass(frozen=True)
class Hyperparameters:
    """The teacher is `networks` of `neurons` a layer, trained for `steps`, and plain trees. The networks have
    the share `networks_share` until validation says otherwise. It labels `neighbours` untimed problems a stage.

    The trees are an opening of `opening_rounds`, up to `stages` of `stage_rounds` that are checked on
    validation problems, `closing_stages` on every problem, and `level_rounds` that calibrate.
    A stage learns from each problem's best `width` rows and from the `width` that the trees now put first.
    Each tree chooses among `tree_features` drawn at random, and `leaf_penalty` is LightGBM's `lambda_l2`.
    Each stage sorts a feature into `bins` anew, and its learning rate is `decay` times that of the one before.
    Beside neighbours, only the fastest `timed_rows` of a timed problem and a few others are used, or all if that is 0.
    The teacher labels a neighbour's leading `labelled_rows`. A stage leaves out the easiest share `skipped` of cases.
    """

    networks: int
    neurons: int
    networks_share: float
    steps: int
    neighbours: int
    trust: float
    leaves: int
    learning_rate: float
    opening_rounds: int
    stages: int
    closing_stages: int
    stage_rounds: int
    width: int
    level_leaves: int
    level_rounds: int
    batch: Batch = LEADERS
    tree_features: int = 20
    leaf_penalty: float = 1
    bins: int = 255
    decay: float = 1
    timed_rows: int = 0
    labelled_rows: int = 14
    skipped: float = 0

    @property
    def nodes(self) -> int:
        """The most that the model can have."""
        rounds = self.opening_rounds + (self.stages + self.closing_stages) * self.stage_rounds
        return rounds * (2 * self.leaves - 1) + max(1, self.level_rounds * (2 * self.level_leaves - 1))

    def within(self, nodes: int) -> "Hyperparameters":
        """Smaller trees and fewer of them, each taking a longer step."""
        if nodes < FEWEST_NODES:
            raise InputError(
                f"a model needs room for {FEWEST_NODES} nodes, and {nodes} are left: raise --max-nodes"
            )
        if (share := nodes / self.nodes) >= 1:
            return self
        leaves, level_leaves = (
            _clip(self.leaves * share**0.4, 4, 63),
            _clip(self.level_leaves * share**0.25, 3, 15),
        )
        level_rounds = _clip(nodes / 10 / (2 * level_leaves - 1), 1, self.level_rounds)
        rounds = (nodes - level_rounds * (2 * level_leaves - 1)) // (2 * leaves - 1)
        stage_rounds = rounds * 7 // 8 // (self.stages + self.closing_stages)
        return replace(
            self,
            leaves=leaves,
            learning_rate=min(0.4, self.learning_rate * (self.stage_rounds / stage_rounds) ** 0.4),
            opening_rounds=rounds - stage_rounds * (self.stages + self.closing_stages),
            stage_rounds=stage_rounds,
            level_leaves=level_leaves,
            level_rounds=level_rounds,
        )


def hyperparameters_for(cases: int, rows: int, quick: bool = False) -> Hyperparameters:
    """`quick` has no teacher, and fewer trees.

    The largest fit takes a few minutes, and its 60,000 leaves sort a catalog in well under a millisecond.
    """
    size = math.sqrt(min(cases, 4000) / 4000)
    neighbours = 0 if quick else _clip(min(rows / 2, 20 * cases, 40_000 - cases), 0, _MOST_NEIGHBOURS)
    # Neighbours make room for larger trees than the timed problems alone would bear.
    room = math.sqrt(min(cases + neighbours / 4, 4000) / 4000)
    large = cases >= 2500 and rows >= 200_000  # wider networks pay, and plain trees add nothing to them
    hyper = Hyperparameters(
        networks=2 if large else 3 if cases >= 1000 else 5,  # the more problems, the less they differ
        neurons=96 if large else 64,
        networks_share=1.0 if large else 0.8,
        steps=_clip(max(1.5 * cases, min(rows / 40, 4 * cases), rows / 400), 60, 4500),
        neighbours=neighbours,
        trust=0.6,
        leaves=_clip(63 * room**0.5, 12, 63),
        learning_rate=0.15,
        opening_rounds=_clip(80 * size, 30, 80),
        stages=3,
        closing_stages=2,
        stage_rounds=_clip(180 * room, 25, 180),
        width=_clip(math.sqrt(rows / cases) * 0.6, 4, 60),
        level_leaves=_clip(15 * size, 4, 15),
        level_rounds=_clip(200 * size, 60, 200),
    )
    if quick:
        return replace(
            hyper,
            networks=0,
            trust=0,
            learning_rate=0.08,
            width=2 * hyper.width,
            stage_rounds=_clip(80 * size, 25, 80),
        )
    if neighbours > _MOST_NEIGHBOURS * 2 / 3:
        # Boosting costs rows times rounds. Many short stages, each with new neighbours, learn more for it.
        rounds = hyper.stage_rounds * 3 // 4
        hyper = replace(hyper, stages=4, stage_rounds=rounds, learning_rate=0.2, decay=0.88, bins=127)
        hyper = replace(hyper, timed_rows=5 * hyper.width, skipped=0.3)
    if large:
        return replace(
            hyper, neighbours=neighbours * 3 // 2, width=max(hyper.width * 5 // 6, 4), labelled_rows=11
        )
    # A teacher's labels are smooth, so the trees may follow them closely. Small fits have the time for it.
    return replace(
        hyper, batch=BROAD, width=min(hyper.width * 3 // 2, 60), tree_features=35, leaf_penalty=0.2
    )
