"""Results as the terminal shows them. The report uses the same rows."""

from collections.abc import Mapping
from textwrap import fill
from typing import Any

from kernelrank.core.errors import brief
from kernelrank.core.terminal import printable, table
from kernelrank.ops.parse import parse_problem
from kernelrank.training.evaluation.evaluation import describe_left_out

TITLES = {
    "model": "this model",
    "with_candidates": "given the candidates",
    "with_policy": "with the policy",
    "promoted": "promoted",
    "shipped": "shipped",
    "baseline": "uhd_gen's recipe",
    "nearest_shape": "nearest tuned shape",
    "fixed_order": "best fixed order",
}
_SOURCES = {
    "declaration": "as the operation declares",
    "grids": "exact, from the stated or recorded grids",
    "times": "found from the times, which it misses by about {error:.0%}",
}
REGRET_HEADINGS = ["mean", "95% interval", "p95", "worst"]

_WIDTH, _RULES_SHOWN = 110, 8
_GAPS = {
    "cannot_run": "They are taken as unable to run.",
    "random": "They lie at random, so they are taken as not timed.",
    "leaders": "Only some instances seem to be timed on each problem, so they are taken as not timed.",
}

Rows = list[list[str]]


def rankers(result: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Each ranker's figures, by title, the model's first."""
    figures = {"model": result, **result["beside"]}
    return {
        TITLES.get(name, name): figures[name]
        for name in dict.fromkeys([*TITLES, *figures])
        if name in figures
    }


def regret_cells(regret: Mapping[str, Any]) -> list[str]:
    low, high = regret["interval"]
    return [
        f"{regret['mean']:.4f}",
        f"{low:.4f} to {high:.4f}",
        f"{regret['p95']:.4f}",
        f"{regret['max']:.4f}",
    ]


def regret_rows(result: Mapping[str, Any]) -> Rows:
    rows = [["regret", *REGRET_HEADINGS, "above 5%", "best of 3", "by time"]]
    for title, figures in rankers(result).items():
        weighted = figures["workload_regret"]
        rows.append(
            [
                title,
                *regret_cells(figures["regret"]),
                f"{figures['above_5_percent']:.1%}",
                f"{figures['top_k']['3']:.4f}",
                "-" if weighted is None else f"{weighted:.4f}",
            ]
        )
    return rows


def regime_rows(result: Mapping[str, Any]) -> Rows:
    everyone = rankers(result)
    rows = [["mean regret", "problems", *everyone]]
    for name, own in result["regimes"].items():
        found = [figures["regimes"].get(name) for figures in everyone.values()]
        rows.append([name, f"{own['problems']:,}", *(f"{f['mean']:.4f}" if f else "-" for f in found)])
    return rows


def agreement_rows(agreement: Mapping[str, Any]) -> Rows:
    rows = [["agreement", "first pick", "95% interval", "in top 3", "in top 10"]]
    for title, figures in rankers(agreement).items():
        (low, high), top_k = figures["interval"], figures["top_k"]
        shares = (
            f"{figures['mean']:.1%}",
            f"{low:.1%} to {high:.1%}",
            f"{top_k['3']:.1%}",
            f"{top_k['10']:.1%}",
        )
        rows.append([title, *shares])
    return rows


def agreement_lead(result: Mapping[str, Any]) -> str:
    return (
        f"Tested on the winners of {result['agreement']['problems']:,} held-out problems. Agreement is how often a "
        "ranker picks the winner. Regret is unknown there, because the other instances have no times."
    )


def cautions(result: Mapping[str, Any]) -> list[str]:
    """What a reader must not miss among the figures."""
    found, missing = [], result.get("picks_without_a_row", {})
    if count := missing.get("cannot_run"):
        found.append(
            f"Asked without candidates, the model puts first an instance that is not known to run on {count:,} of the "
            f"{result['problems']:,} problems. Each counts as a regret of 1: send candidates, or correct the rules."
        )
    if count := missing.get("untimed"):
        found.append(
            f"Asked without candidates, the model's first pick was not timed on {count:,} of the "
            f"{result['problems']:,} problems. There the regret is that of its first pick that was timed."
        )
    if result.get("beats_fixed_order") is False:
        found.append("This model is no better than one fixed order, so `promote` takes it only with --force.")
    return found


def _regret_facts(result: Mapping[str, Any]) -> Rows:
    rows = []
    for title, figures in list(rankers(result).items())[1:]:
        mean, (low, high) = figures["behind"]["mean"], figures["behind"]["interval"]
        paired = f"its mean regret minus this model's is {mean:+.4f} (95% interval {low:+.4f} to {high:+.4f})"
        rows.append([title, paired])
    top_k = sorted(result["top_k"].items(), key=lambda item: int(item[0]))
    rows.append(["best of top k", ", ".join(f"{k}: {value:.4f}" for k, value in top_k)])
    if floor := result["noise_floor"]:
        rows.append(
            [
                "noise floor",
                f"a regret of {floor['mean']:.4f}, from {floor['problems']:,} problems that were timed twice",
            ]
        )
    if error := result["calibration"]:
        median, p95 = error["median_error"], error["p95_error"]
        rows.append(
            [
                "predicted TFLOPS",
                f"the first pick's is off by {median:.1%} at the median and {p95:.1%} at p95",
            ]
        )
    if shortlist := result["shortlist"]:
        length, coverage = shortlist["mean_length"], shortlist["coverage"]
        rows.append(
            [
                "shortlist",
                f"{length:.2f} instances on average; {coverage:.1%} include one within 1% of the best",
            ]
        )
    if failed := result["failed_picks"]:
        rows.append(["failed picks", f"{failed:,}, and each counts as a regret of 1"])
    return rows


def facts(result: Mapping[str, Any]) -> Rows:
    """What does not fit the tables, as pairs of a heading and a sentence."""
    rows = _regret_facts(result) if result["regret"] else []
    if set(statuses := result["rows"]) != {"ok"}:
        counts = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
        rows.append(["rows", f"{sum(statuses.values()):,}: {counts}"])
    if left_out := describe_left_out(result["left_out"]):
        rows.append(["problems left out", left_out])
    return rows + [["note", note] for note in result["notes"]]


def evaluation(result: Mapping[str, Any]) -> str:
    parts = []
    if result["regret"]:
        parts += [
            f"Tested on {result['problems']:,} held-out problems. Regret is 1 - best time / picked time.",
            table(regret_rows(result)),
            table(regime_rows(result)) if result["regimes"] else "",
        ]
    if result.get("agreement"):
        parts += [fill(agreement_lead(result), _WIDTH), table(agreement_rows(result["agreement"]))]
    parts += [table(facts(result), "<"), *(fill(caution, _WIDTH) for caution in cautions(result))]
    return "\n\n".join(filter(None, parts))


def rule_lines(record: Mapping[str, Any], most: int) -> list[str]:
    """The first of the rules that a model keeps a `record` of."""
    lines = []
    for entry in record["rules"][:most]:
        count, first = entry["instances"], brief(entry.get("first", ""), 50)
        whom = first if count == 1 else f"{count:,} instances, such as {first}"
        lines.append(entry["require"] + (count < record["instances"]) * f"  (for {whom})")
    return lines + [f"and {len(record['rules']) - most:,} more"] * (len(record["rules"]) > most)


def gaps(record: Mapping[str, Any]) -> str:
    """What the gaps that the rules leave were taken to mean."""
    if not record.get("gaps"):
        return ""
    share = record["gaps"] / record["pairs"]
    return f"{share:.1%} of the pairs of a problem and an allowed instance have no row. {_GAPS[record['verdict']]}"


def _time(measured: float | str | None) -> str:
    return f"{measured:.2f}" if isinstance(measured, float) else measured or "-"


def explanation(result: Mapping[str, Any], shown: int) -> str:
    ranked, seen = result["ranked"], " (the model trained on it)" if result["trained_on"] else ""
    parts = [printable(str(parse_problem(result["problem"]))) + seen]
    if ranked:
        times = [(e["measured_us"], e["instance"]) for e in ranked if isinstance(e["measured_us"], float)]
        always = {result["versus"], min(times)[1] if times else None}
        rows = [
            ["instance", "TFLOPS" if result["calibrated"] else "score", "measured µs" if times else "", ""]
        ]
        for place, entry in enumerate(ranked):
            label = entry["instance"]
            marks = {
                "pinned": label in result["pinned"],
                "shortlist": place < (result["shortlist"] or 0),
                "unmeasured": label in result["unmeasured"],
                "fastest": times and label == min(times)[1],
            }
            if place < shown or label in always:
                measured = _time(entry["measured_us"]) if times else ""
                notes = ", ".join(mark for mark, applies in marks.items() if applies)
                rows.append([f"{place + 1:>2} {label}", f"{entry['score']:.4g}", measured, notes])
        parts.append(f"{len(ranked):,} instances were ranked.\n{table(rows)}")
    else:
        parts.append("No instance is left to rank.")
    if reasons := result["reasons"]:
        rows = [["feature", "first", "other", "lead"]]
        rows += [
            [r["feature"], f"{r['winner']:.5g}", f"{r['other']:.5g}", f"{r['lead']:+.4f}"]
            for r in reasons[:8]
        ]
        if rest := reasons[8:]:
            rows.append([f"{len(rest)} more", "", "", f"{sum(r['lead'] for r in rest):+.4f}"])
        names = printable(f"{ranked[0]['instance']} leads {result['versus']}")
        parts.append(f"{names} by {result['lead']:+.4f} in log score:\n{table(rows)}")
    elif ranked and result["versus"] not in (None, ranked[0]["instance"]):
        parts.append(printable(f"It ties with {result['versus']}, and the catalog's order decides."))
    if result["filtered"]:
        lines = [
            printable(f"{len(group['instances']):>6,}  {group['reason']} (such as {group['instances'][0]})")
            for group in result["filtered"]
        ]
        parts.append("\n".join(["Filtered out:", *lines]))
    return "\n\n".join(parts)


def training(result: Mapping[str, Any], problems: int) -> str:
    lines = [
        f"Model {result['id']}: {printable(result['model'])}",
        f"{result['trees']:,} trees, {result['nodes']:,} nodes, {len(result['features'])} features and "
        f"{result['bytes']:,} bytes, from {problems:,} problems.",
    ]
    if roles := result["training"].get("roles"):
        named = (role if role == knob else f"{role}={knob}" for role, knob in sorted(roles.items()))
        lines.append(printable(f"Knob roles: {', '.join(named)}."))
    for count, found in result["training"].get("launch", {}).items():
        source = _SOURCES[found["source"]].format_map(found)
        lines.append(printable(f"{count.capitalize()}: {found['expression']} ({source})."))
    if (record := result["training"].get("rules", {})).get("rules"):
        source = f"from {record['file']}" if "file" in record else "inferred from the rows"
        lines += ["", printable(f"Rules {source} (`kernelrank rules` writes them out):")]
        lines += [printable(f"  {line}") for line in rule_lines(record, _RULES_SHOWN)]
    lines += filter(None, [fill(gaps(record), _WIDTH)])
    tested = (
        evaluation(result) if "problems" in result else "No problem was held out, so its regret is not known."
    )
    return "\n".join([*lines, "", tested])
