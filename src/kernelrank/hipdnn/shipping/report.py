"""What `ship` prints: the files, the diff, the check, the DVC commands and text for the pull request."""

import difflib
import hashlib
import shlex
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kernelrank.core.expr.expressions import KERNEL, references
from kernelrank.core.expr.simplify import term_count
from kernelrank.hipdnn.descriptors.dvc import HEURISTICS, tracked
from kernelrank.hipdnn.descriptors.uhd import TFLOPS
from kernelrank.hipdnn.rankers.runtime import TIME, Ranker
from kernelrank.hipdnn.rankers.signature import MOST_TERMS, MOST_TREES
from kernelrank.hipdnn.shipping import oracle
from kernelrank.hipdnn.shipping.check import Check, Decision
from kernelrank.hipdnn.shipping.install import MODEL_FILE
from kernelrank.hipdnn.shipping.ship import Shipment

_SHOWN_PICKS = 4
_LONGEST_DIFF_LINE = 160
_FIXED = {
    "spatial_dims": "{} spatial axes",
    "element_bytes": "elements of {} bytes",
    "floating": "no integer types",
}


def cost(ranker: Ranker) -> dict[str, int]:
    if ranker.model is None or ranker.uhd is None:
        return {}
    terms = {"graph_terms": 0, "kernel_terms": 0, "mixed_terms": 0}
    for entry in ranker.uhd.signature:
        sides = {name.startswith(KERNEL) for name in references(entry)}
        terms["mixed_terms" if len(sides) > 1 else "kernel_terms" if True in sides else "graph_terms"] += (
            term_count(entry)
        )
    return {
        "trees": ranker.model.tree_count,
        "nodes": ranker.model.node_count,
        "bytes": ranker.size,
        "features": len(ranker.uhd.signature),
        "feature_terms": sum(terms.values()),
        **terms,
    }


def cost_text(ranker: Ranker) -> str:
    return (
        "{trees:,} trees, {nodes:,} nodes, {bytes:,} bytes; {features:,} features of {feature_terms:,} terms"
    ).format(**cost(ranker))


def cost_section(shipment: Shipment) -> str:
    """What one ranking costs hipDNN, and how to pay less."""
    counts = cost(shipment.ranker)
    lines = [
        "Cost to hipDNN: {trees:,} trees and {feature_terms:,} terms".format(**counts),
        "  for each graph: {graph_terms:,} terms".format(**counts),
        "  for each candidate: the trees, {mixed_terms:,} terms that mix graph and kernel, "
        "and {kernel_terms:,} of the kernel alone".format(**counts),
    ]
    if taken := [
        text.format(shipment.fixed[name]) for name, text in _FIXED.items() if name in shipment.fixed
    ]:
        lines.append(f"  the features are written for graphs like those of training: {', '.join(taken)}")
    if counts["trees"] > MOST_TREES or counts["feature_terms"] > MOST_TERMS:
        lines.append(f"  for a cheaper ranker, train with --max-trees {MOST_TREES} --max-terms {MOST_TERMS}")
    return "\n".join(lines)


def estimators_json(shipment: Shipment) -> list[dict[str, Any]]:
    loaded = {
        found.metric: found for found in shipment.check.estimators if found.id in shipment.promotion.ids
    }
    return [
        {"uhd": loaded[metric].id, "metric": metric, "arch": loaded[metric].arch, "graphs": graphs}
        | {"median_error": error, **cost(loaded[metric])}
        for metric, _, graphs, error in shipment.estimators
    ]


def _decided_by(decision: Decision) -> str:
    if decision.model:
        return "model"
    return decision.ranker.uhd.adapter if decision.ranker and decision.ranker.uhd else "declared_order"


def _model_json(ranker: Ranker) -> dict[str, Any]:
    listed = {"id": ranker.id, "arch": ranker.arch, "metric": ranker.metric}
    faults = [fault._asdict() for fault in ranker.faults]
    return listed | {"adapter": ranker.uhd and ranker.uhd.adapter, "faults": faults, **cost(ranker)}


def _decision_json(decision: Decision) -> dict[str, Any]:
    return {
        "arch": decision.arch,
        "decided_by": _decided_by(decision),
        "uhd": decision.ranker and decision.ranker.id,
        "why": decision.why,
        "second_opinion": decision.second_opinion or None,
        "samples": [
            {"problem": p.to_json(), "instance": label, "score": s} for p, label, s in decision.picks
        ],
    }


def check_json(*checks: Check) -> dict[str, Any]:
    """Of an engine, or of several of its slots."""
    first, faults = checks[0], list(dict.fromkeys(fault for check in checks for fault in check.faults))
    decisions = [(v.metric, _decision_json(v) | _slot(check)) for check in checks for v in check.decisions]
    return {
        "engine": first.engine.name,
        "ok": not faults,
        "faults": faults,
        "semantics_revision": first.semantics.revision,
        "semantics_source": first.semantics.source or None,
        "rankers": [_model_json(ranker) | _slot(check) for check in checks for ranker in check.rankers],
        "predict_engine": [*map(_model_json, first.estimators)],
        "decisions": [decision for metric, decision in decisions if metric != TIME],
        "time_decisions": [decision for metric, decision in decisions if metric == TIME],
    }


def _slot(check: Check) -> dict[str, str]:
    return {"slot": check.engine.slot} if check.engine.slot else {}


def check_text(check: Check) -> str:
    engine = check.engine
    helpers = len(engine.kernels) - len(engine.selectable())
    lines = [
        f"{engine} (kernels: {len(engine.selectable()):,}, helpers: {helpers}, knobs: {len(engine.knobs)})"
    ]
    lines += [f"  {check.semantics}", *(f"  FAULT: {refusal}" for refusal in check.refusals)]
    for ranker in (*check.rankers, *check.estimators):
        state = "DISABLED" if ranker.faults else f"loads, {cost_text(ranker)}" if ranker.model else "loads"
        lines += [f"  {ranker}: {state}", *(f"    {fault.text}" for fault in ranker.faults)]
    for decision in check.decisions:
        where = "any architecture" if decision.arch == "default" else decision.arch
        lines.append(f"On {where}, {decision.ranker or 'declared order'} decides: {decision.why}")
        if decision.model is None:
            continue
        hint = "" if decision.picks else " (give some with --shapes)"
        lines.append(
            f"  scored {len(decision.picks)} problems from the files alone, on every kernel whose metadata "
            f"does not rule it out; the engine's matcher may refuse some{hint}"
        )
        uhd = decision.ranker.uhd if decision.ranker else None
        unit = {TFLOPS: " TFLOPS", TIME: " ms"}[uhd.metric] if uhd and uhd.calibrated else ""
        for problem, label, score in decision.picks[:_SHOWN_PICKS]:
            lines += [
                f"    {problem}",
                f"      {label}, " + ("no score" if score is None else f"{score:.4g}{unit}"),
            ]
        lines += [f"  FAULT: {fault}" for fault in decision.faults]
        if decision.picks and not decision.faults:
            lines.append(
                f"  {decision.second_opinion} agrees"
                if decision.second_opinion
                else f"  no second opinion: {oracle.NAME} is not on PATH"
            )
    return "\n".join(lines)


def diff(shipment: Shipment) -> str:
    """For reading, not for `patch`: long features are cut short."""
    lines: list[str] = []
    for path, new in shipment.changes.items():
        sides = [shipment.engine.tree.read(path) if path.is_file() else b"", new]
        if path.name == MODEL_FILE:
            texts = [
                [f"{len(side):,} bytes, SHA-256 {hashlib.sha256(side).hexdigest()}"] * bool(side)
                for side in sides
            ]
        else:
            texts = [side.decode(errors="replace").splitlines() for side in sides]
        lines += difflib.unified_diff(
            texts[0], texts[1], str(path) if sides[0] else "/dev/null", str(path), lineterm=""
        )
    return "\n".join(
        line if len(line) <= _LONGEST_DIFF_LINE or line[1] in "+-" else f"{line[:_LONGEST_DIFF_LINE]}..."
        for line in lines
    )


def dvc_commands(shipment: Shipment) -> list[str]:
    """Empty for an engine that keeps nothing in DVC."""
    files = list(shipment.promotion.files)
    folder = shipment.engine.ued.path.parent
    if not (items := tracked(folder)):
        return []
    added = {item.path: item.pointer for item in items if any(_inside(path, item.path) for path in files)}
    # Upstream tracks either the whole of heuristics/ or each model.bin in it.
    singly = any(_inside(item.path, folder / HEURISTICS) for item in items)
    for model in (path for path in files if path.name == MODEL_FILE):
        if not any(_inside(model, path) for path in added):
            new = model if singly else folder / HEURISTICS
            added[new] = new.with_name(new.name + ".dvc")
    in_git = [path for path in files if not any(_inside(path, kept) for kept in added)]
    return [
        shlex.join(map(str, command))
        for command in (
            ["dvc", "add", *added],
            ["dvc", "push", *added.values()],
            ["git", "add", *added.values(), *in_git],
        )
    ]


def _inside(path: Path, folder: Path) -> bool:
    return (path.parent.resolve() / path.name).is_relative_to(folder.parent.resolve() / folder.name)


def pull_request(shipment: Shipment, evidence: Mapping[str, Any]) -> str:
    """Markdown. `evidence` has what the store told of the timings and of regret, and `notes` for what not."""
    model, engine, planned = shipment.model, shipment.engine, shipment.promotion
    replaces = {new: f", replacing `{old}`" * (old not in (None, new)) for new, old in planned.ids.items()}
    graphs = "an unknown number of" if model.trained_on is None else f"{len(model.trained_on):,}"
    machines = "GPUs and nodes not recorded"
    if evidence.get("gpus"):
        machines = f"GPUs: {evidence['gpus']}, nodes: {evidence['hosts']}"
    versions = [
        f"kernelrank {version('kernelrank')}",
        f"UED revision {engine.ued.revision}",
        f"KMD revision {engine.kmd.revision}",
        f"feature semantics {shipment.form.semantics}",
        *evidence.get("toolchains", ()),
    ]
    calibrated = shipment.ranker.uhd is not None and shipment.ranker.uhd.calibrated
    units = " and ".join("ms" if ranker.metric == TIME else "TFLOPS" for ranker in shipment.rankers)
    lines = [
        f"Update the kernel ranker of {engine}",
        "",
        *(
            f"- UHD `{r.id}` for `{r.arch}`{f' ({TIME})' * (r.metric == TIME)}{replaces[r.id]}"
            for r in shipment.rankers
        ),
        f"- Model `{model.id}`: {cost_text(shipment.ranker)}",
        "- Scores are "
        + (f"calibrated {units}" if calibrated else "not calibrated, so hipDNN gets no estimate from them"),
        f"- Trained on {graphs} graphs and {len(model.catalog.instances):,} kernels, revision "
        + ", ".join(f"`{revision}`" for revision in model.revisions),
        f"- Timed on {' and '.join(map(str, model.devices))}; {machines}",
        f"- Versions: {', '.join(versions)}",
    ]
    if shipment.pruned:
        loss = evidence.get("pruning_loss")
        lost = f", at a mean loss of {loss['mean']:.4f} (worst {loss['max']:.4f})" if loss else ""
        lines.append(f"- The catalog has since been pruned by {len(shipment.pruned):,} kernels{lost}")
    for made in estimators_json(shipment):
        error = made["median_error"]
        lines.append(
            "- predict_engine UHD `{uhd}` for `{arch}` ({metric})".format(**made)
            + f"{replaces[made['uhd']]}: trained on {made['graphs']:,} graphs"
            + ("" if error is None else f", median error {error:.1%} on held-out ones")
        )
    if shipment.outdated:
        lines.append(f"- These predict_engine models must be retrained: {', '.join(shipment.outdated)}")
    if "regret" in evidence:
        kind = "held-out" if evidence["held_out"] else "training"
        lines += [
            "",
            f"| Regret on {evidence['problems']:,} {kind} graphs | Mean | 95% interval | p95 | Worst |",
            "|---|---|---|---|---|",
        ]
        for name, key in (("This model", "regret"), (evidence.get("shipped", ""), "shipped_regret")):
            if regret := evidence.get(key):
                row = "{mean:.4f} | {interval[0]:.4f} to {interval[1]:.4f} | {p95:.4f} | {max:.4f}"
                lines.append(f"| {name} | {row.format(**regret)} |")
    for note in evidence.get("notes", ()):
        lines += ["", note]
    return "\n".join(lines)
