"""The report's plots, each as an SVG image in a data URL."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from kernelrank.core.expr.program import Floats
from kernelrank.core.terminal import printable
from kernelrank.training.evaluation.text import TITLES, rankers

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {
    TITLES["model"]: "#0072b2",
    TITLES["with_policy"]: "#56b4e9",
    TITLES["with_candidates"]: "#000000",
    TITLES["nearest_shape"]: "#d55e00",
    TITLES["promoted"]: "#009e73",
    TITLES["shipped"]: "#cc79a7",
    TITLES["baseline"]: "#e69f00",
    TITLES["fixed_order"]: "#808080",
}
_OURS = _COLOURS[TITLES["model"]]
_FEATURES_SHOWN = 16


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(5.4, 3.6), layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    return axes


def _image(axes: Axes) -> str:
    figure, buffer = axes.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    # Text is left to the browser, which has the glyphs that matplotlib's font lacks.
    settings: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "kernelrank"}
    with matplotlib.rc_context(settings), warnings.catch_warnings(action="ignore"):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    labels = [printable(name if len(name) < 32 else name[:29] + "...") for name in names]
    axes.set_yticks(range(len(names)), labels, parse_math=False, fontsize=9)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="y", visible=False)


def distribution(regrets: Mapping[str, Floats]) -> str:
    axes = _axes("regret", "problems with more regret")
    levels = np.geomspace(0.001, 1, 200)
    for title, regret in regrets.items():
        above = 1 - np.searchsorted(np.sort(regret), levels, side="right") / len(regret)
        axes.plot(levels, above, label=title, color=_COLOURS.get(title))
    axes.set(xscale="log", xlim=(0.001, 1), ylim=(0, None))
    axes.set_xticks([0.001, 0.01, 0.05, 0.2, 1], ["0.1%", "1%", "5%", "20%", "100%"])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _image(axes)


def regimes(result: Mapping[str, Any]) -> str:
    axes, everyone, names = _axes("mean regret", ""), rankers(result), list(result["regimes"])
    height = 0.8 / len(everyone)
    for number, (title, figures) in enumerate(everyone.items()):
        means = [figures["regimes"].get(name, {"mean": np.nan})["mean"] for name in names]
        places = np.arange(len(names)) - 0.4 + (number + 0.5) * height
        axes.barh(places, means, height, label=title, color=_COLOURS.get(title))
    _name_rows(axes, [f"{name} ({result['regimes'][name]['problems']:,})" for name in names])
    return _image(axes)


def top_k(result: Mapping[str, Any]) -> str:
    axes = _axes("leading instances timed", "mean regret of the fastest")
    for title, figures in rankers(result).items():
        counts = sorted(map(int, figures["top_k"]))
        axes.plot(
            counts, [figures["top_k"][str(k)] for k in counts], "o-", label=title, color=_COLOURS.get(title)
        )
        axes.set_xticks(counts)
    if floor := result["noise_floor"]:
        axes.axhline(floor["mean"], color="black", linestyle=":", label="noise floor")
    axes.set_yscale("symlog", linthresh=0.001, linscale=0.5)
    axes.set_ylim(0, max(axes.dataLim.ymax, 0.001) * 1.5)
    axes.yaxis.set_major_formatter("{x:g}")
    return _image(axes)


def learning_curve(points: Sequence[Mapping[str, Any]], problems: int, regret: Mapping[str, Any]) -> str:
    axes = _axes("training problems", "mean regret, with its 95% interval")
    for title, colour, some in (
        ("quick fits", "#d55e00", points),
        (TITLES["model"], _OURS, [{"problems": problems, **regret}]),
    ):
        means, bounds = np.array([p["mean"] for p in some]), np.array([p["interval"] for p in some]).T
        axes.errorbar(
            [p["problems"] for p in some], means, abs(bounds - means), fmt="o-", color=colour, label=title
        )
    counts = [point["problems"] for point in points]
    axes.set(xscale="log", ylim=(0, None))
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.xaxis.set_minor_locator(NullLocator())
    return _image(axes)


def boosting_curve(curve: Sequence[Sequence[float]]) -> str:
    axes = _axes("trees", "mean regret on validation problems")
    axes.plot(*np.array(curve).T, "o-", color=_OURS)
    axes.set(xlim=(0, None), ylim=(0, max(axes.dataLim.ymax, 0.001) * 1.1))
    return _image(axes)


def importance(shares: Mapping[str, float], of: str) -> str:
    axes = _axes(f"share of {of}", "")
    names = sorted(shares, key=lambda name: -shares[name])[:_FEATURES_SHOWN]
    axes.barh(range(len(names)), [shares[name] for name in names], color=_OURS)
    _name_rows(axes, names)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _image(axes)
