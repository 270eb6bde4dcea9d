"""Cross features: what a tiling does to a problem. Trees cannot divide, so they are given the quotients."""

from kernelrank.features.views import Formulas, alignment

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
