"""What each library would run, given a file. These follow the libraries' sources, and share no code with ours."""

import json
import math
from pathlib import Path

import pandas as pd


def _closest(path, m, dropped=()):
    if not path.exists():
        return None
    configs = {int(key): value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    distances = [abs(key - m) for key in configs]
    return list(configs.values())[distances.index(min(distances))]


def vllm_moe(folder, experts, n, device, m, dtype=None, block_shape=None):
    """vllm/model_executor/layers/fused_moe/fused_moe.py"""
    device = "NVIDIA_H200" if "H200" in device.split() else device.replace(" ", "_")
    name = f"E={experts},N={n},device_name={device}" + (f",dtype={dtype}" if dtype else "")
    name += f",block_shape=[{block_shape[0]},{block_shape[1]}]" if block_shape else ""
    return _closest(Path(folder, f"{name}.json"), m, ["triton_version"])


def sglang_moe(root, triton, experts, n, device, m, dtype=None, block_shape=None):
    """sglang/srt/layers/moe/fused_moe_triton/fused_moe_triton_config.py: the configs of the two products."""
    name = f"E={experts},N={n},device_name={device.replace(' ', '_')}" + (f",dtype={dtype}" if dtype else "")
    name += f",block_shape={list(block_shape)}" if block_shape else ""
    folder = Path(root, "configs", "triton_" + triton.replace(".", "_"))
    up, down = _closest(folder / f"{name}.json", m), _closest(folder / f"{name}_down.json", m)
    assert down is None or down["BLOCK_SIZE_M"] == up["BLOCK_SIZE_M"]
    return up, down or up


def block_gemm(library, folder, device, m, n, k):
    """vLLM's quantization/utils/fp8_utils.py, and SGLang's quantization/fp8_kernel.py."""
    shape = {"vllm": "[128,128]", "sglang": "[128, 128]"}[library]
    name = f"N={n},K={k},device_name={device.replace(' ', '_')},dtype=fp8_w8a8,block_shape={shape}.json"
    return _closest(Path(folder, name), m)


def _next_power(number):
    return 2 ** math.ceil(math.log2(number))


def aiter_gemm(path, **key):
    """aiter/ops/gemm_op_a8w8.py, aiter/tuned_gemm.py and csrc/py_itfs_cu/gemm_common.cu. It gives a function of M."""
    frame = pd.read_csv(path).drop_duplicates()
    key = {name: value for name, value in key.items() if name in frame}
    rows = frame.set_index(["M", *key]).to_dict("index")  # which refuses a repeated key

    def find(m):
        step = next(s for limit, s in ((256, 16), (1024, 32), (4096, 64), (math.inf, 128)) if m <= limit)
        coarse = 8192 if m > 8192 and key["N"] > 4096 else _next_power(m)
        tried = [m] if "B" in key else [m, math.ceil(m / step) * step, coarse]
        return next(filter(None, (rows.get((padded, *key.values())) for padded in tried)), None)

    return find


def aiter_moe(path, **key):
    """aiter/fused_moe.py. It gives a function of the number of tokens."""
    frame = pd.read_csv(path)
    if "gfx" not in frame:
        frame["gfx"] = frame["cu_num"].map({256: "gfx950", 80: "gfx942", 304: "gfx942"})
    if "_tag" in frame:
        frame = frame[frame["_tag"] != "flydsl_fallback"]
    assert len(key) == 13
    rows = frame.set_index(["token", *key]).to_dict("index")

    def find(tokens):
        tiers = [_next_power(tokens)] if tokens < 32768 else [t for t in (131072, 32768) if tokens >= t]
        return next(filter(None, (rows.get((tier, *key.values())) for tier in tiers)), None)

    return find


def aiter_triton_gemm(configs, arch, name, m, n, k):
    """aiter/ops/triton/utils/gemm_config_utils.py"""
    nested = [Path(configs, arch, b, "gemm", name.lower().replace("-", "_")) for b in ("triton", "gluon")]
    if folder := next((folder for folder in nested if (folder / "DEFAULT.json").exists()), None):
        default, special = folder / "DEFAULT.json", folder / f"{name}-N={n}-K={k}.json"
    else:
        default, special = (
            Path(configs, "gemm", f"{arch}-{name}{end}.json") for end in ("", f"-N={n}-K={k}")
        )
    assert default.exists()
    table = json.loads((special if special.exists() else default).read_text())
    bounds = [1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192]
    for bound in bounds:
        if m <= bound and f"M_LEQ_{bound}" in table:
            return table[f"M_LEQ_{bound}"]
    for bound in bounds[::-1]:
        if m >= bound and f"M_GEQ_{bound}" in table:
            return table[f"M_GEQ_{bound}"]
    return table["any"]


def aiter_triton_moe(configs, arch, kind, m):
    """aiter/ops/triton/utils/moe_config_utils.py"""
    table = json.loads(Path(configs, "moe", f"{arch}-MOE-{kind}.json").read_text())
    return table["small_M" if m < 256 else "medium_M" if m < 1024 else "large_M"]


def tunableop(path, validators):
    """aten/src/ATen/cuda/tunable/Tunable.cpp: each solution and time, by operator and signature."""
    found, results = {}, {}
    for parts in (line.split(",") for line in Path(path).read_text().splitlines()):
        if parts[0] == "Validator" and len(parts) >= 3:
            found[parts[1]] = parts[2]
        elif len(parts) >= 3:
            results.setdefault((parts[0], parts[1]), (parts[2], float(parts[3]) if parts[3:] else 0))
    return results if found == validators else {}


def hipblaslt(path, version, by_header):
    """UserDrivenTuningParser.cpp, in its newer form or its older: the solutions that it would try for each key."""
    first, *lines = Path(path).read_text().splitlines()
    if first.partition("Git Version: ")[2] != version:
        return {}
    sizes, types = ("batch_count", "m", "n", "k"), ("a_type", "b_type", "c_type", "compute_type")
    wanted = ("transA", "transB", *sizes, *types, "solution_index")
    found, rest = {}, iter(lines)
    for line in rest:
        cells = line.strip().split(",")
        if by_header and "transA" in line:
            entry = [
                v for name, v in zip(cells, next(rest).strip().split(","), strict=False) if name in wanted
            ]
        elif not by_header and len(cells) == 37:
            entry = [cells[place] for place in (0, 1, 3, 4, 5, 6, 17, 18, 19, 21, 34)]
        else:
            continue
        if entry[-1].isdecimal() and int(entry[-1]) > 0:
            found.setdefault(tuple(entry[:-1]), []).append(int(entry[-1]))
    return found
