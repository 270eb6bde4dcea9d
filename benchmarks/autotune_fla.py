"""Operations of fla-core, unedited, under `kernelrank run` and under Triton's own autotuner.

    python benchmarks/autotune_fla.py [OPERATION...] [--folder DIR] [--stage cold|warm]

It needs a GPU, PyTorch and fla-core. Each operation runs under each tuner in a process of its own. In the cold stage
all run at once, with empty caches, so a first call includes compiling. The warm stage keeps the compiled kernels and no
timing. Its processes take turns on the GPU, so it compares speed too. The exit status is 1 if results differ.
"""

import argparse
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch

from kernelrank.backends.python.timing import GatedTimer

OPERATIONS = ("rms_norm", "l2norm", "swiglu", "chunk_simple_gla", "chunk_gated_delta_rule")
TUNERS = {"triton": [], "kernelrank": [sys.executable, "-m", "kernelrank.cli", "run", "--"]}
MOST_ERROR = 2**-7  # the norm of the difference over the result's: two roundings of bf16


def operation(name, shape=(4, 2048, 8, 128), device="cuda", dtype=torch.bfloat16):
    """A function that gives a list of tensors. The first three have a backward pass too."""
    from fla import ops
    from fla.modules.activations import swiglu
    from fla.modules.norm.l2norm import l2norm
    from fla.modules.norm.layernorm import rms_norm

    torch.manual_seed(0)
    q, k, v, g = (torch.randn(shape, device=device, dtype=dtype) for _ in range(4))
    k = torch.nn.functional.normalize(k, dim=-1)
    decay, beta = torch.nn.functional.logsigmoid(g[..., 0].float() + 3), g[..., 1].sigmoid()

    def with_gradients(function, *leaves):
        leaves = [leaf.clone().requires_grad_() for leaf in leaves]
        return lambda: [out := function(*leaves), *torch.autograd.grad(out, leaves, g.view_as(out))]

    return {
        "rms_norm": with_gradients(lambda x, w: rms_norm(x, w, None), q.flatten(2), v[0, 0].flatten()),
        "l2norm": with_gradients(l2norm, q),
        "swiglu": with_gradients(swiglu, q.flatten(2), v.flatten(2)),
        "chunk_simple_gla": lambda: ops.chunk_simple_gla(q, k, v, decay, output_final_state=True),
        "chunk_gated_delta_rule": lambda: ops.chunk_gated_delta_rule(
            q, k, v, decay, beta, output_final_state=True
        ),
    }[name]


def work(name, out, stage):
    call = operation(name)
    torch.cuda.synchronize()
    with (out.parent / "turn").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX if stage == "warm" else fcntl.LOCK_SH)
        start = time.perf_counter()
        outputs = [tensor.detach() for tensor in call()]
        torch.cuda.synchronize()
        first_s, timer = time.perf_counter() - start, GatedTimer()
        device_us = median(timer.time(call) for _ in range(31))
    torch.save({"first_s": first_s, "device_us": device_us, "outputs": [t.cpu() for t in outputs]}, out)


def run(tuner, name, folder, stage):
    """What `work` saved, or None if it failed."""
    out = folder / f"{stage}-{tuner}-{name}.pt"
    env = {
        "TRITON_CACHE_DIR": folder / tuner,
        "KERNELRANK_STORE": out.with_suffix(""),
        "FLA_CACHE_RESULTS": 0,
    }
    command = [*TUNERS[tuner], sys.executable, __file__, name, "--stage", stage, "--work", out]
    done = subprocess.run(command, env=os.environ | {variable: str(value) for variable, value in env.items()})
    return None if done.returncode else torch.load(out)


def compare(name, folder, stage):
    """Print a line as soon as both tuners have run, and say whether their results are equal."""
    cold = stage == "cold"
    with ThreadPoolExecutor(len(TUNERS)) as pool:
        results = dict(
            zip(TUNERS, pool.map(lambda tuner: run(tuner, name, folder, stage), TUNERS), strict=True)
        )
    if not all(results.values()):
        return False
    pairs = zip(*(own["outputs"] for own in results.values()), strict=True)
    errors = [float((a.float() - b.float()).norm() / a.float().norm()) for a, b in pairs]
    shown = ["first_s"] if cold else ["first_s", "device_us"]  # cold processes share the GPU
    figures = {f"{tuner}_{what}": round(own[what], 2) for tuner, own in results.items() for what in shown}
    print(json.dumps({"operation": name, "stage": stage, **figures, "error": max(errors)}), flush=True)
    return all(error <= MOST_ERROR for error in errors)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("operations", nargs="*", default=list(OPERATIONS))
    parser.add_argument("--folder", type=Path, help="keeps the caches from one stage to the next")
    parser.add_argument("--stage", choices=["cold", "warm"], help="default: both")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        return work(*args.operations, args.work, args.stage)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.folder or Path(scratch)).mkdir(exist_ok=True)
        equal = []
        for stage in [args.stage] if args.stage else ["cold", "warm"]:
            with ThreadPoolExecutor(len(args.operations)) as pool:
                equal += pool.map(partial(compare, folder=folder, stage=stage), args.operations)
        return int(not all(equal))


if __name__ == "__main__":
    sys.exit(main())
