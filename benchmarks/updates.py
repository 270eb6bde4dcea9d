"""How long a ban, a promotion and a rollback take to reach every shape that a running dispatcher has cached.

python benchmarks/updates.py [--shapes 4096]

A real endpoint and a dispatcher of the built-in GEMM catalog run on the CPU, with their default settings. The two
models are made by hand to prefer different instances. The times are on the wall clock, from the write of the file
until every shape has been launched with the new pick, so they include those launches.
"""

import argparse
import json
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from endpoint import running

from kernelrank.core.records.trees import Ensemble
from kernelrank.models.model import Model
from kernelrank.ops.parse import parse_problem
from kernelrank.serving import Client, Dispatcher


class CountingClient(Client):
    calls_on_launches = 0

    def sort(self, *request: object, **options: object) -> dict:
        self.calls_on_launches += threading.current_thread() is threading.main_thread()
        return super().sort(*request, **options)


def preferring(dispatcher: Dispatcher, index: int) -> Model:
    """It has no trees, so its order is that of the priorities."""
    catalog, none = dispatcher.built.catalog, np.zeros(0, np.int32)
    instances = tuple(replace(it, priority=int(i == index)) for i, it in enumerate(catalog.instances))
    trees = Ensemble(none, none, np.zeros(0), none, none)
    return Model(replace(catalog, instances=instances), {}, trees, ("r",), (dispatcher.device.card.info,))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", type=int, default=4096)
    args = parser.parse_args()
    problems = [
        {"op": "gemm", "dtype": "fp32", "m": 1 + i % 16, "n": 1 + i // 16 % 16, "k": 1 + i // 256}
        for i in range(args.shapes)
    ]
    plain = Dispatcher("gemm", device="cpu")
    first, second = np.flatnonzero(plain.built.catalog.serves([*map(parse_problem, problems)]).all(axis=0))[
        :2
    ]
    labels, result = plain.built.catalog.labels, {}
    buffers = {name: plain.device.allocate(4 * 16 * (16 + args.shapes)) for name in plain.built.tensors}
    with tempfile.TemporaryDirectory() as folder:
        model, policy = Path(folder, "m.krm"), Path(folder, "policy.toml")
        preferring(plain, first).save(model)
        policy.touch()
        changes = {
            "promotion": (lambda: preferring(plain, second).save(model), labels[first]),
            "rollback": (lambda: preferring(plain, first).save(model), labels[second]),
            "ban": (lambda: policy.write_text(f'[[ban]]\ninstance = "{labels[first]}"'), labels[first]),
        }
        with running(
            "-m", "kernelrank.cli", "serve", model, "--policy", policy, "--port", 0, "--json"
        ) as server:
            client = CountingClient(f"http://127.0.0.1:{server.port}", timeout_s=60)
            with Dispatcher("gemm", device="cpu", endpoint=client) as dispatcher:
                assert {dispatcher.launch(problem, **buffers).instance for problem in problems} == {
                    labels[first]
                }
                client.calls_on_launches = 0
                for name, (change, old) in changes.items():
                    change()
                    started, cpu_s = time.monotonic(), time.process_time() + server.cpu_s()
                    for problem in problems:  # the first launched is ranked again last
                        while dispatcher.launch(problem, **buffers).instance == old:
                            time.sleep(0.02)
                    cpu_s = time.process_time() + server.cpu_s() - cpu_s
                    result[name] = {"seconds": round(time.monotonic() - started, 1), "cpu_s": round(cpu_s, 1)}
    print(json.dumps(result | {"calls_on_launches": client.calls_on_launches}, indent=1))


if __name__ == "__main__":
    main()
