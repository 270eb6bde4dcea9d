"""Problems on which even the best instance is far from the roofline: where a new kernel would pay."""

from typing import Any

import numpy as np

from kernelrank.training.pruning.speeds import Speeds


def far_from_roofline(
    speeds: Speeds, share: float, peak_tflops: float | None = None, peak_gbps: float | None = None
) -> list[dict[str, Any]] | None:
    """Those below `share` of it, the farthest first. None where problems have no count of FLOPs and bytes.

    A peak that is not given is the best that any problem reached, for arithmetic among those of its type.
    The quickest problem gives the cost of a launch, so that small problems are not blamed for being small.
    """
    sizes = [[problem.variables.get(name) for name in ("flops", "bytes")] for problem in speeds.problems]
    if not all(isinstance(value, int | float) and value > 0 for pair in sizes for value in pair):
        return None
    (flops, traffic), best_us = np.array(sizes, dtype=np.float64).T, speeds.best_us
    device, types = (
        np.array(speeds.device),
        np.array([str(p.variables.get("dtype")) for p in speeds.problems]),
    )
    launch_us, compute_us, memory_us = np.empty((3, len(best_us)))
    for number, dtype in set(zip(device, types, strict=True)):
        card = device == number
        kind = card & (types == dtype)
        launch_us[kind] = best_us[card].min()
        compute_us[kind] = flops[kind] / (1e6 * peak_tflops if peak_tflops else (flops / best_us)[kind].max())
        memory_us[kind] = traffic[kind] / (1e3 * peak_gbps if peak_gbps else (traffic / best_us)[card].max())
    roofline_us = launch_us + np.maximum(compute_us, memory_us)
    reached = roofline_us / best_us
    return [
        {
            "problem": speeds.problems[i].to_json(),
            "share": float(reached[i]),
            "best": speeds.catalog.labels[speeds.speed[:, i].argmax()],
            "best_us": float(best_us[i]),
            "roofline_us": float(roofline_us[i]),
            "bound": "compute" if compute_us[i] > memory_us[i] else "memory",
        }
        for i in np.argsort(reached, kind="stable")
        if reached[i] < share
    ]
