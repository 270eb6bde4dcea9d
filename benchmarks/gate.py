"""How often the promotion gate refuses a model, by the number of test problems.

Quick models are fitted to 40, 100 and twice to 300 problems of the H100 table. Each pair is compared on 200 random
samples of other problems. The peer refuses any model whose mean regret is higher, or whose p95 is 0.005 higher.
"""

from pathlib import Path

import numpy as np

from kernelrank.core.store.rows import conform
from kernelrank.core.terminal import table
from kernelrank.formats.timings.read import read_timings
from kernelrank.training.data import splits
from kernelrank.training.data.loading import from_rows
from kernelrank.training.evaluation import metrics
from kernelrank.training.ranker.fit import fit
from kernelrank.training.registry.gate import objections

TABLE = Path(__file__).resolve().parent / "data/triton_conv_dgrad_bf16_h100.parquet"
SIZES = (10, 20, 50, 200, 1000)


def without_statistics(ours, theirs):
    return ours.mean() > theirs.mean() or np.quantile(ours, 0.95) > np.quantile(theirs, 0.95) + 0.005


def main() -> None:
    (timings,) = read_timings(TABLE)
    data = from_rows([(timings.revision, conform(timings.rows))])
    place = np.argsort(np.argsort(splits.draws(data.problems, "gate")))
    test, regrets = data.cases((place >= 1000) & data.testable), []
    for first, count in (0, 40), (100, 100), (300, 300), (600, 300):
        model = fit(data.cases((place >= first) & (place < first + count)), quick=True)
        regrets.append(test.regret(test.scores(model)))
    metrics.interval = lambda values: [0.0, 0.0]  # only the messages need it, and it takes most of the time
    random, rows = np.random.default_rng(0), [["new model, old model", *(f"{n:,} problems" for n in SIZES)]]
    for new, old in (2, 0), (2, 1), (2, 3), (1, 2), (0, 2):
        rows.append([f"regret {regrets[new].mean():.3f}, {regrets[old].mean():.3f}"])
        for size in SIZES:
            samples = [random.choice(len(test), size, replace=False) for _ in range(200)]
            ours, peer = (
                np.mean([bool(refuses(regrets[new][some], regrets[old][some])) for some in samples])
                for refuses in (objections, without_statistics)
            )
            rows[-1].append(f"{ours:.0%} ({peer:.0%})")
    print("Share refused by the gate, and in brackets by the peer:")
    print(table(rows))


if __name__ == "__main__":
    main()
