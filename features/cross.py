"""Cross features: what a tiling does to a problem. Trees cannot divide, so they are given the quotients."""

from kernelrank.features.views import Formulas, alignment

# Stand-ins for what a catalog or a device does not state. Trees need only the right order of size.
ASSUMED: Formulas = {
    "cus": ("device.cu_count", "128"),
    "lanes": ("device.warp_size", "32"),
    "item_bytes": ("element_bytes", "2"),
    "splits": ("split_k", "1"),
    "depth": ("stages", "2"),
    "step": ("tile_k", "1"),
    "warp_count": ("warps", "warps_m * warps_n", "threads / 64", "threads_m * threads_n / 64", "4"),
}

PROBLEM: Formulas = {
    "intensity": "flops / bytes",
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
    "step_bytes": "(tile_m + tile_n) * step * item_bytes",
    # The blocks that one CU holds at once, by its shared memory, its registers and its warp slots.
    "by_shared": (
        "max(device.lds_size, shared_bytes) // (shared_bytes + 1024)",
        "229376 // (shared_bytes + 1024)",
        "229376 // (step_bytes * depth + 1024)",
    ),
    "by_registers": ("256 // (ceil_div(registers, 8) * warp_count)", "16"),
    "occupancy": "max(1, min(by_shared, by_registers, 64 / warp_count))",
    "resident_warps": "occupancy * warp_count",
}

PAIR: Formulas = {
    "tiles_m": "ceil_div(gemm_m, tile_m)",
    "tiles_n": "ceil_div(gemm_n, tile_n)",
    "blocks": "tiles_m * tiles_n * gemm_count * splits",
    "fill_m": "gemm_m / (tiles_m * tile_m)",
    "fill_n": "gemm_n / (tiles_n * tile_n)",
    "fill_k": "run_k / (ceil_div(run_k, step) * step)",
    "fill": "fill_m * fill_n * fill_k",
    "k_steps": "ceil_div(ceil_div(run_k, step) * gemm_k / run_k, splits)",
    "steps_per_stage": "k_steps / depth",
    "blocks_per_cu": "blocks / cus",
    "turns": "ceil_div(blocks, cus)",
    "turn_fill": "blocks_per_cu / turns",
    "waves": "blocks_per_cu / occupancy",
    "wave_fill": "waves / ceil_div(waves, 1)",
    "active_warps": "min(blocks_per_cu, occupancy) * warp_count",
    "bytes_in_flight": "min(blocks_per_cu, occupancy) * step_bytes * min(depth, k_steps)",
    # What the busiest CU has to do, over the time that a good kernel takes for the whole problem.
    "matrix_work": "turns * k_steps * (tile_area * step) / roofline_ns",
    "load_work": "turns * k_steps * step_bytes / roofline_ns",
    "store_work": "turns * tile_area / roofline_ns",
    "chain": "ceil_div(waves, 1) * k_steps / roofline_ns",
    "wave_starts": "ceil_div(waves, 1) / roofline_ns",
    "issue_work": "turns * k_steps * warp_count / roofline_ns",
}
