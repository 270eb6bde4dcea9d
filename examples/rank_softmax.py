"""Time softmax kernels on this machine's CPU, fit a ranker, measure it and ask it for a pick.

python examples/rank_softmax.py softmax.krm
"""

import sys
import tempfile
from pathlib import Path

import kernelrank as kr

catalog = Path(__file__).parent / "catalogs" / "softmax.toml"
problems = [
    {"dtype": "fp32", "rows": rows, "columns": columns}
    for rows in (1, 4, 16, 48)
    for columns in (10, 24, 32, 64, 100, 128, 256, 1000, 1024)
]
with tempfile.TemporaryDirectory() as store:
    timings = kr.collect(catalog, problems, store=store, device="cpu")

unseen = timings["rows"] == 16
model = kr.fit(timings[~unseen], recipe="quick")
print(kr.evaluate(model, timings[unseen]))

model.save(sys.argv[1])
best = kr.load(sys.argv[1]).sort({"op": "softmax", "dtype": "fp32", "rows": 32, "columns": 512}, limit=1)[0]
print(f"\nFor 32 rows of 512, launch {best.instance}")
