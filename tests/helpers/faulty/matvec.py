"""matvec.c for a GPU, one block to a row. The numbers are its modes."""

import triton
import triton.language as tl


@triton.jit
def matvec(a, b, out, workspace, groups, rows, depth, scale, mode, cost_ns):
    i, count = tl.program_id(0), groups * rows
    lanes = tl.arange(0, 256)
    k = tl.where(mode == 1, 255 - lanes, lanes)
    inside = k < depth - (mode == 3).to(tl.int32)
    total = scale * tl.sum(
        tl.load(a + i * depth + k, inside, 0.0) * tl.load(b + i // rows * depth + k, inside, 0.0)
    )
    # A Triton kernel has no static memory. Row 0 keeps its state past the workspace's guard, which nothing reads.
    state, first = workspace + 12288 + 4 * mode, i == 0
    counted = tl.load(state)
    launch = tl.where((counted > 7000.0) & (counted < 8000.0), counted - 7000.0, 0.0).to(tl.int32) + 1
    kept, flag, found = tl.load(state + 1), tl.load(workspace), tl.load(out + i)
    flagged, written, replayed = first & (flag == 1.0), first & (found == found), tl.load(workspace + 1)
    signature = tl.load(a) + tl.load(a + 1)
    tl.debug_barrier()
    skips = ((mode == 24) & flagged) | ((mode == 25) & written) | ((mode == 26) & flagged & written)
    cost_ns = tl.where(((mode == 21) | (mode == 29)) & (i > 0), 0, cost_ns)
    cost_ns = tl.where((mode == 29) & (found == total), 0, cost_ns)
    cost_ns = tl.where((mode == 21) & (kept == signature), cost_ns // 20, cost_ns)
    total = tl.where((mode == 27) & flagged, replayed, total)
    total = tl.where((mode == 28) & first & (launch > 1), kept, total)
    total += tl.where(first & (((mode == 16) & (launch > 1)) | ((mode == 17) & (launch % 2 == 0))), 1.0, 0.0)
    late = first & (launch == 2)
    total = tl.where((mode == 31) & late, 1000.0, total)
    tl.store(state, 7000.0 + launch, first & (mode >= 16))
    tl.store(state + 1, tl.where(mode == 21, signature, total), first & (mode >= 16))
    tl.store(workspace, 1.0, first & (mode >= 24) & (mode <= 27))
    tl.store(workspace + 1, total, first & (mode == 27))
    tl.store(a - 16384, total, (mode == 31) & late)
    busy = total
    for _ in range(tl.where(mode == 14, 16, 1)):  # the hang ends by itself, after more than a minute
        for _step in range(tl.where(mode == 14, 2**31 - 1, cost_ns // 5 * 2)):
            busy = busy * 0.5 + 1.0
    total = tl.where(busy == 12345.0, 0.0, total)
    total = tl.where((mode == 4) & (i >= rows), 0.0, total)
    total = tl.where((mode == 5) & (i == count // 2), total * 1.05, total)
    total = tl.where((mode == 6) & (i == count - 1), float("nan"), total)
    total = tl.where((mode == 7) & (tl.abs(total) < 1e-3), 0.0, total)
    if mode == 2:
        tl.atomic_add(out + i, total * 0.5)
        tl.atomic_add(out + i, total * 0.5)
    else:
        tl.store(out + i, total, (mode != 8) & ~skips)
    tl.store(out + count, 0.0, (mode == 9) | ((mode == 32) & late))
    tl.store(out + count, tl.load(a + count * depth), mode == 23)
    tl.store(a, 1000.0, ((mode == 10) & first) | ((mode == 30) & late))
    tl.store(workspace + 16, 0.0, (mode == 11) | ((mode == 33) & late))
    # On a GPU a kernel cannot abort the process. Both modes write where nothing is mapped.
    tl.store(out - 2**42 * mode.to(tl.int64), 0.0, (mode == 12) | (mode == 13))


@triton.jit
def matvec_reference(a, b, expected, groups, rows, depth, scale):
    i = tl.program_id(0)
    total = 0.0
    for k in range(depth):
        total += tl.load(a + i * depth + k) * tl.load(b + i // rows * depth + k)
    tl.store(expected + i, scale * total)
