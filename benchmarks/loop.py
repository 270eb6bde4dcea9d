"""The whole loop, live: an endpoint, two client processes that stay up, and `maintain` between bursts of traffic.

    python benchmarks/loop.py [--cpu] [--shapes 60] [--plot docs/img/loop.png]

The kernel is the fp8 GEMM of examples/triton, or with --cpu a blocked NumPy product. It starts with no model, and
the traffic moves from few rows to many. Regret is on separate draws of each kind, timed in full in another store.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import numpy as np

import kernelrank as kr

EXAMPLES = Path(__file__).resolve().parents[1] / "examples/triton"
TRAFFIC = {"1 to 16 rows": (0, 4), "32 to 256 rows": (5, 8), "512 to 4,096 rows": (9, 12)}
STAGES = [*TRAFFIC, "512 to 4,096 rows"]  # the last has new shapes of a known kind
TEST_SHAPES = 20


def blocked_product(x, w, rows, columns):
    out = np.empty((len(x), len(w)), np.float32)
    for i in range(0, len(x), rows):
        for j in range(0, len(w), columns):
            out[i : i + rows, j : j + columns] = (x[i : i + rows, None] * w[None, j : j + columns]).sum(
                axis=2
            )
    return out


blocked = kr.PythonCatalog(
    "blocked_product",
    [{"rows": rows, "columns": columns} for rows in (8, 32, 128, 512, 4096) for columns in (8, 32, 256)],
    lambda p: tuple(np.random.randn(p[name], p["k"]).astype(np.float32) for name in "mn"),
    blocked_product,
    lambda x, w: x @ w.T,
)


def open_catalog(cpu: bool):
    if cpu:
        return blocked, f"{Path(__file__).resolve()}:blocked"
    sys.path.insert(0, str(EXAMPLES))
    import catalogs

    return catalogs.gemm, f"{EXAMPLES}/catalogs.py:gemm"


def draw(op: str, stage: str, count: int, cpu: bool, random: Random) -> list[dict]:
    widths = (16, 24, 32, 48) if cpu else (512, 1024, 2048, 4096, 7168)
    return [
        {"op": op, "m": round(2 ** random.uniform(*TRAFFIC[stage]))}
        | {x: random.choice(widths) for x in "nk"}
        for _ in range(count)
    ]


def client(name: str, url: str, cpu: bool, work, results) -> None:
    from kernelrank.serving import Dispatcher

    catalog, device = open_catalog(cpu)[0], "cpu" if cpu else "auto"
    options = {
        "endpoint": url,
        "device": device,
        "report": True,
        "report_s": 0.5,
        "source": name,
        "audit": 0.1,
    }
    with Dispatcher(catalog, **options) as dispatcher:
        for problems in iter(work.get, None):
            for problem in problems:
                arguments = catalog.inputs(problem)
                for _ in range(10):
                    dispatcher.call(problem, *arguments)
            results.put(name)


def plot(regrets: dict[str, list[float]], device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for stage, values in regrets.items():
        axes.plot(range(len(values)), values, marker="o", label=stage)
    ticks = ["no model", *(f"check {i}, after\n{stage}" for i, stage in enumerate(STAGES, 1))]
    axes.set_xticks(range(len(ticks)), ticks, fontsize=8)
    axes.set(ylabel="mean regret", ylim=(0, None), title=f"maintain on {device}")
    axes.legend(title="test shapes")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--shapes", type=int, default=60, help="served in each burst (60)")
    parser.add_argument("--budget", default="50%")
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    (catalog, source), random, device = open_catalog(args.cpu), Random(0), "cpu" if args.cpu else "auto"
    command, spawn = [sys.executable, "-m", "kernelrank.cli"], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        store, log = Path(folder, "store"), Path(folder, "served.jsonl")
        shapes = {stage: draw(catalog.op, stage, TEST_SHAPES, args.cpu, random) for stage in TRAFFIC}
        tests = {
            k: kr.collect(source, v, store=Path(folder, "tests"), device=device) for k, v in shapes.items()
        }
        declared = catalog.describe()
        first = declared.labels[declared.declared_order[0]]

        def regret(frame, model) -> float:
            losses = []
            for sizes, rows in frame.groupby(list("mnk")):
                times, problem = (
                    rows.set_index("instance")["time_us"],
                    dict(zip("mnk", map(int, sizes), strict=True)),
                )
                pick = model.sort({"op": catalog.op, **problem}, limit=1)[0].instance if model else first
                losses.append(np.nan_to_num(1 - times.min() / times[pick], nan=1))
            return float(np.mean(losses))

        regrets = {stage: [regret(frame, None)] for stage, frame in tests.items()}
        (store / "promoted").mkdir(parents=True)
        serve = [
            "serve",
            store / "promoted",
            "--port",
            "0",
            "--log-shapes",
            log,
            "--reports",
            store,
            "--json",
        ]
        with subprocess.Popen([*command, *serve], stdout=subprocess.PIPE) as server:
            url = json.loads(server.stdout.readline())["url"]
            queues, results = [spawn.Queue() for _ in range(2)], spawn.Queue()
            clients = [
                spawn.Process(target=client, args=(f"client{i}", url, args.cpu, queue, results), daemon=True)
                for i, queue in enumerate(queues)
            ]
            try:
                for process in clients:
                    process.start()
                for stage in STAGES:
                    problems = draw(catalog.op, stage, args.shapes, args.cpu, random)
                    for queue in queues:  # in turn, since they share one device
                        queue.put(problems)
                        results.get(timeout=600)
                    time.sleep(2)  # for their last reports
                    flags = [
                        "--catalog",
                        source,
                        "--device",
                        device,
                        "--budget",
                        args.budget,
                        "--recipe",
                        args.recipe,
                    ]
                    maintain = [
                        "maintain",
                        "--served",
                        log,
                        "--store",
                        store,
                        "--once",
                        "--no-mlflow",
                        *flags,
                    ]
                    subprocess.run([*command, *maintain], check=False)
                    model = next(map(kr.load, store.glob("promoted/*.krm")), None)
                    for kind, frame in tests.items():
                        regrets[kind].append(regret(frame, model))
                for queue, process in zip(queues, clients, strict=True):
                    queue.put(None)
                    process.join()
                subprocess.run([*command, "traffic", "--store", store], check=False)
            finally:
                server.terminate()
    for stage, values in regrets.items():
        print(f"{stage:>20}:", *(f"{value:.4f}" for value in values))
    if args.plot:
        plot(regrets, tests[STAGES[0]]["device"][0], args.plot)


if __name__ == "__main__":
    main()
