"""AITER's Triton block-scale GEMM as a Python catalog, from its own unedited source, beside its stock config.

    PYTHONPATH=FOLDER python benchmarks/aiter_gemm.py

FOLDER has `aiter/ops/triton` of ROCm/aiter. AITER has configs for AMD GPUs only. On another GPU the stock config is
the one for gfx950, without the options that only AMD's compiler takes, so it was not tuned for that GPU.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from aiter.ops.triton._triton_kernels.gemm.basic.gemm_a8w8_blockscale import _get_config
from aiter.ops.triton.gemm.basic.gemm_a8w8_blockscale import gemm_a8w8_blockscale
from aiter.ops.triton.utils._triton import arch_info

import kernelrank as kr
from kernelrank.backends.python.configs import label

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "triton"))
from block_scale_gemm import inputs, reference

# Layers of DeepSeek-V3, for all of which AITER has a tuned file.
SHAPES = [(16, 7168, 2048), (1024, 7168, 2048), (64, 4608, 7168), (4096, 3072, 1536)]
CONFIGS = [
    {"BLOCK_SIZE_M": m, "BLOCK_SIZE_N": n, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 4, "NUM_KSPLIT": split}
    | {"num_warps": warps, "num_stages": 3, "cache_modifier": ""}
    for m, n, warps, split in itertools.product((16, 64, 128), (32, 64, 128), (4, 8), (1, 4))
    if split == 1 or (m <= 64 and warps == 4)
]
_AMD_ONLY = ("waves_per_eu", "matrix_instr_nonkdim", "kpack")


def run(x, w, x_scale, w_scale, **config):
    return gemm_a8w8_blockscale(x, w, x_scale, w_scale, config=config, backend="triton")


def stock_config(m, n, k):
    if torch.version.hip:
        return _get_config(m, n, k, backend="triton")[0]
    with mock.patch.object(arch_info, "get_arch", lambda: "gfx950"):
        config, _ = _get_config(m, n, k, backend="triton")
    return {name: value for name, value in config.items() if name not in _AMD_ONLY}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    problems = [dict(zip("mnk", shape, strict=True)) for shape in SHAPES]
    stock = [stock_config(*shape) for shape in SHAPES]
    arguments = inputs(problems[0])
    torch.cuda.synchronize()
    started = time.time()
    run(*arguments, **stock[0])
    torch.cuda.synchronize()
    print(
        f"{torch.cuda.get_device_name()}: the stock config's first call takes {time.time() - started:.1f} s"
    )

    configs = list({label(config): config for config in [*stock, *CONFIGS]}.values())
    catalog = kr.PythonCatalog("block_scale_gemm", configs, inputs, run, reference)
    with tempfile.TemporaryDirectory() as store:
        started = time.time()
        frame = kr.collect(catalog, problems, store=store)
    ratios, previous = [], started
    for problem, config in zip(problems, stock, strict=True):
        rows = frame.query("m == {m} and n == {n} and k == {k}".format(**problem)).set_index("instance")
        best, theirs, ended = (
            rows["time_us"].idxmin(),
            rows.loc[label(config)],
            rows["measured_at"].max().timestamp(),
        )
        ratios.append(rows["time_us"][best] / theirs["time_us"])
        print(
            f"{problem}: {rows['status'].value_counts().to_dict()} in {ended - previous:.1f} s, compiling included"
        )
        print(
            f"  stock {theirs['time_us']:.1f} us {theirs['reason']}, best {rows['time_us'][best]:.1f} us: {best}"
        )
        previous = ended
    print(*frame.loc[frame["status"] != "ok", "reason"].unique()[:4], sep="\n")
    print(f"best over stock, geometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
