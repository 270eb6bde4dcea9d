"""The production figures as tables, for the terminal and for a model's report."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelrank.ops.parse import parse_problem
from kernelrank.serving.traffic.production import Loss, Production


class Table(NamedTuple):
    """The first row has the headings. `align` is as for `core.terminal.table`."""

    title: str
    note: str
    rows: list[list[str]]
    align: str


def _duration(time_us: float) -> str:
    unit, size = ("s", 1e6) if time_us >= 1e6 else ("ms", 1e3) if time_us >= 1e3 else ("µs", 1)
    return f"{time_us / size:,.1f} {unit}"


def _loss_cells(loss: Loss) -> list[str]:
    problem = parse_problem(loss.problem)
    figures = f"{loss.launches:,}", f"{loss.regret:.3f}", _duration(loss.lost_us)
    return [str(problem).removeprefix(f"{problem.op} "), loss.instance, loss.best, *figures]


def tables(figures: Sequence[Production], days: int) -> list[Table]:
    if not figures:
        return []
    rows = [
        ["op", "device", "model", "launches", "out of range", "shapes", "audited", "regret", "95% interval"]
    ]
    losses = []
    for one in figures:
        counts = [
            f"{one.launches:,}",
            f"{one.out_of_range:.1%}",
            f"{one.shapes:,}",
            f"{one.audited_shapes:,}",
        ]
        regret = (
            [f"{one.regret:.3f}", "{:.3f} to {:.3f}".format(*one.interval)] if one.interval else ["-", "-"]
        )
        rows.append([one.op, one.device, one.model or "none", *counts, *regret])
        if one.worst:
            worst = [_loss_cells(loss) for loss in one.worst]
            losses.append(
                Table(
                    f"Shapes that lose the most time under {f'model {one.model}' if one.model else 'no model'}",
                    f"The audited shapes of {one.op} on {one.device}, against their fastest candidates.",
                    [["problem", "launched", "fastest", "launches", "regret", "lost"], *worst],
                    "<<<>",
                )
            )
    note = f"The launches that clients reported today and in the {days} days before. Regret is the mean over launches."
    return [Table("Production", note, rows, "<<<>"), *losses]
