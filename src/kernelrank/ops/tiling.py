"""Features of a tiled kernel. Trees cannot divide, so they are given the quotients.

They see a problem as `gemm_count` matrix products of `gemm_m` x `gemm_n` x `gemm_k`, which an operation defines
among its features. `run_k` is the stretch of K that is contiguous in memory, which a K tile cannot cross. `align_m`
is there where M can run along memory, as pixels never do. An operation's feature replaces one here of the same name.
"""

from kernelrank.core.records.operation import Formulas

SIDES = ("gemm_m", "gemm_n", "gemm_k")
PRODUCTS = (*SIDES, "gemm_count")

# Spellings of Triton, Composable Kernel, rocKE, CUTLASS, Tensile and rocMLIR, in lower case and without
# separators. Earlier ones win.
KNOB_SPELLINGS = {
    "tile_m": "tilem blockm blocksizem mperblock gemmmperblock mt0 macrotile0 macrotilem mtile ctam bm tm",
    "tile_n": "tilen blockn blocksizen nperblock gemmnperblock mt1 macrotile1 macrotilen ntile ctan bn tn",
    "tile_k": "tilek blockk blocksizek kperblock gemmkperblock mt2 depthu macrotilek ktile ctak bk tk",
    "split_k": "splitk ksplit numksplit gsu globalsplitu kbatch splitkfactor splitkslices numkvsplits",
    "warps": "warps numwarps nwarps warpcount numwaves wavesperblock",
    "warps_m": "warpm warpsm mwarp mwaves wavesm",
    "warps_n": "warpn warpsn nwarp nwaves wavesn",
    "threads": "threads numthreads blocksize threadsperblock workgroupsize",
    "threads_m": "wg0 workgroup0",
    "threads_n": "wg1 workgroup1",
    "stages": "stages numstages nstages pipelinestages prefetchstages",
    "shared_bytes": "sharedbytes ldsbytes ldssize lds smem smembytes sharedmemory shared",
    "registers": "registers regs nregs numregs vgprs vgprcount vgpr",
}

# CUs and KiB of shared memory for each CU, of the commonest part of each arch. Imported tables rarely say.
_USUAL = {
    "gfx906": (60, 64),
    "gfx908": (120, 64),
    "gfx90a": (110, 64),
    "gfx942": (304, 64),
    "gfx950": (256, 160),
    "sm_80": (108, 164),
    "sm_90": (132, 228),
}


def alignment(extent: str) -> str:
    """The largest power of two, up to 128, that divides `extent`."""
    return " ".join(f"{2**i} if divisible({extent}, {2**i}) else" for i in range(7, 0, -1)) + " 1"


BY_NAME: Formulas = {
    "gemm_m": ("m", "M"),
    "gemm_n": ("n", "N"),
    "gemm_k": ("k", "K"),
    "gemm_count": ("batch", "batch_count", "1"),
    "run_k": "gemm_k",
    "align_m": alignment("gemm_m"),
}


def assumed(arch: str) -> Formulas:
    """Stand-ins for what a catalog or a device does not state. Trees need only the right order of size."""
    cus, shared_kib = _USUAL.get(arch.partition(":")[0], (128, 128))
    # An AMD CU has 512 KiB of vector registers for waves of 64, and an NVIDIA SM half of that for 32.
    lanes = 64 if arch.startswith("gfx") else 32
    return {
        "cus": ("device.cu_count", str(cus)),
        "shared_per_cu": str(shared_kib * 1024),
        "item_bytes": ("element_bytes", "2"),
        "splits": ("split_k", "1"),
        "depth": ("stages", "2"),
        "step": ("tile_k", "1"),
        "warp_count": (
            "warps",
            "warps_m * warps_n",
            f"threads / {lanes}",
            f"threads_m * threads_n / {lanes}",
            "4",
        ),
    }


PROBLEM: Formulas = {
    "intensity": "flops / bytes",
    "roofline_tflops": "flops / roofline_ns / 1000",
    "outputs": "gemm_m * gemm_n * gemm_count",
    "outputs_per_k": "outputs / gemm_k",
    "aspect": "gemm_m / gemm_n",
    "align_n": alignment("gemm_n"),
    "align_k": alignment("run_k"),
}

TILE: Formulas = {
    "tile_area": "tile_m * tile_n",
    "tile_aspect": "tile_m / tile_n",
    "area_per_warp": "tile_area / warp_count",
    "area_per_edge": "tile_area / (tile_m + tile_n)",
    "step_per_warp": "area_per_warp * step",
    "step_bytes": "(tile_m + tile_n) * step * item_bytes",
    # The blocks that one CU holds at once, by its shared memory, its registers and its warp slots.
    "by_shared": ("shared_per_cu // (shared_bytes + 1024)", "shared_per_cu // (step_bytes * depth + 1024)"),
    "by_registers": ("256 // (ceil_div(registers, 8) * warp_count)", "16"),
    "occupancy": "max(1, min(by_shared, by_registers, 64 / warp_count))",
    "resident_warps": "occupancy * warp_count",
}

GRID: Formulas = {
    "tiles_m": "ceil_div(gemm_m, tile_m)",
    "tiles_n": "ceil_div(gemm_n, tile_n)",
    "blocks": "tiles_m * tiles_n * gemm_count * splits",
}

PAIR: Formulas = {
    "fill_m": "gemm_m / (tiles_m * tile_m)",
    "fill_n": "gemm_n / (tiles_n * tile_n)",
    "fill_k": "run_k / (ceil_div(run_k, step) * step)",
    "fill": "fill_m * fill_n * fill_k",
    # Where stride phases get unequal shares of the taps, the longest sets the time.
    "k_steps": (
        "ceil_div(ceil_div(run_k, step) * most_taps, splits)",
        "ceil_div(ceil_div(run_k, step) * gemm_k / run_k, splits)",
    ),
    "steps_per_stage": "k_steps / depth",
    "blocks_per_cu": "blocks / cus",
    "turns": "ceil_div(blocks, cus)",
    "turn_fill": "blocks_per_cu / turns",
    "waves": "blocks_per_cu / occupancy",
    "wave_fill": "waves / ceil_div(waves, 1)",
    "active_warps": "min(blocks_per_cu, occupancy) * warp_count",
    "bytes_in_flight": "min(blocks_per_cu, occupancy) * step_bytes * min(depth, k_steps)",
    "last_turns": "turns - (ceil_div(waves, 1) - 1) * occupancy",
    "row_bytes": "min(tile_n, gemm_n) * item_bytes",
    "run_bytes": "min(step, run_k) * item_bytes",
    # What the busiest CU has to do, over the time that a good kernel takes for the whole problem.
    "matrix_work": "turns * k_steps / roofline_ns * (tile_area * step)",
    "load_work": "turns * k_steps / roofline_ns * step_bytes",
    "issue_work": "turns * k_steps / roofline_ns * warp_count",
    "store_work": "turns / roofline_ns * tile_area",
    "warp_starts": "turns / roofline_ns * warp_count",
    "padded_loads": "turns / roofline_ns * (k_steps + depth - 1) * step_bytes",
    "unmasked_loads": "turns / roofline_ns * gemm_k / splits * (min(tile_m, gemm_m) + min(tile_n, gemm_n))",
    # What cannot overlap: each wave waits for the one before, and each K step for its loads.
    "wave_starts": "ceil_div(waves, 1) / roofline_ns",
    "chain": "wave_starts * k_steps",
    "stalls": "chain / max(1, depth - 1)",
    "warp_loads": "chain * (step_bytes / warp_count)",
    "warp_stores": "wave_starts * area_per_warp",
    # Traffic of the whole device.
    "all_loads": "gemm_count * gemm_k / cus / roofline_ns * (gemm_m * tiles_n + gemm_n * tiles_m)",
    "rereads": "gemm_count * gemm_k / cus / roofline_ns * gemm_m * (tiles_n - 1)",
    "split_traffic": "outputs / cus / roofline_ns * (splits if splits > 1 else 0)",
}
