"""What `ship` prints: the files, the diff, the check, the DVC commands and text for the pull request."""

import difflib
import hashlib
import shlex
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kernelrank.hipdnn.descriptors.dvc import HEURISTICS, tracked
from kernelrank.hipdnn.descriptors.uhd import SEMANTICS_REVISION, json_nodes
from kernelrank.hipdnn.rankers.runtime import Ranker
from kernelrank.hipdnn.shipping.check import ORACLE, Check, Decision
from kernelrank.hipdnn.shipping.install import MODEL_FILE
from kernelrank.hipdnn.shipping.ship import Shipment

_SHOWN_PICKS = 4
_LONGEST_DIFF_LINE = 160


def cost(ranker: Ranker) -> dict[str, int]:
    if ranker.model is None or ranker.uhd is None:
        return {}
    return {
        "trees": ranker.model.tree_count,
        "nodes": ranker.model.node_count,
        "bytes": ranker.size,
        "features": len(ranker.uhd.signature),
        "feature_terms": sum(1 for _ in json_nodes(ranker.uhd.signature)),
    }


def cost_text(ranker: Ranker) -> str:
    return (
        "{trees:,} trees, {nodes:,} nodes, {bytes:,} bytes; {features:,} features of {feature_terms:,} terms"
    ).format(**cost(ranker))


def _decided_by(decision: Decision) -> str:
    if decision.model:
        return "model"
    return decision.ranker.uhd.adapter if decision.ranker and decision.ranker.uhd else "declared_order"


def check_json(check: Check) -> dict[str, Any]:
    return {
        "engine": check.engine.name,
        "ok": not check.faults,
        "faults": check.faults,
        "rankers": [
            {"id": r.id, "arch": r.arch, "metric": r.metric, "adapter": r.uhd and r.uhd.adapter}
            | {"faults": [fault._asdict() for fault in r.faults], **cost(r)}
            for r in check.rankers
        ],
        "decisions": [
            {
                "arch": v.arch,
                "decided_by": _decided_by(v),
                "uhd": v.ranker and v.ranker.id,
                "why": v.why,
                "second_opinion": v.second_opinion or None,
                "samples": [
                    {"problem": p.to_json(), "instance": label, "score": s} for p, label, s in v.picks
                ],
            }
            for v in check.decisions
        ],
    }


def check_text(check: Check) -> str:
    engine = check.engine
    helpers = len(engine.kernels) - len(engine.selectable())
    lines = [
        f"{engine.name} (kernels: {len(engine.selectable()):,}, helpers: {helpers}, knobs: {len(engine.knobs)})"
    ]
    for ranker in check.rankers:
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
        for problem, label, score in decision.picks[:_SHOWN_PICKS]:
            unit = " TFLOPS" * decision.model.calibrated
            lines += [
                f"    {problem}",
                f"      {label}, " + ("no score" if score is None else f"{score:.4g}{unit}"),
            ]
        lines += [f"  FAULT: {fault}" for fault in decision.faults]
        if decision.picks and not decision.faults:
            lines.append(
                f"  {decision.second_opinion} agrees"
                if decision.second_opinion
                else f"  no second opinion: {ORACLE} is not on PATH"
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
    model, *_ = files = list(shipment.promotion.files)
    folder = shipment.engine.ued.path.parent
    if not (items := tracked(folder)):
        return []
    added = {item.path: item.pointer for item in items if any(_inside(path, item.path) for path in files)}
    if not any(_inside(model, path) for path in added):
        # Upstream tracks either the whole of heuristics/ or each model.bin in it.
        singly = any(_inside(item.path, folder / HEURISTICS) for item in items)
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
    replaces = f", replacing `{planned.replaces}`" if planned.replaces not in (None, planned.id) else ""
    graphs = "an unknown number of" if model.trained_on is None else f"{len(model.trained_on):,}"
    machines = "GPUs and nodes not recorded"
    if evidence.get("gpus"):
        machines = f"GPUs: {evidence['gpus']}, nodes: {evidence['hosts']}"
    versions = [
        f"kernelrank {version('kernelrank')}",
        f"UED revision {engine.ued.revision}",
        f"KMD revision {engine.kmd.revision}",
        f"feature semantics {SEMANTICS_REVISION}",
        *evidence.get("toolchains", ()),
    ]
    calibrated = shipment.ranker.uhd is not None and shipment.ranker.uhd.calibrated
    lines = [
        f"Update the kernel ranker of {engine.name}",
        "",
        f"- UHD `{planned.id}` for `{shipment.ranker.arch}`{replaces}",
        f"- Model `{model.id}`: {cost_text(shipment.ranker)}",
        "- Scores are "
        + ("calibrated TFLOPS" if calibrated else "not calibrated, so hipDNN gets no estimate from them"),
        f"- Trained on {graphs} graphs and {len(model.catalog.instances):,} kernels, revision "
        + ", ".join(f"`{revision}`" for revision in model.revisions),
        f"- Timed on {' and '.join(map(str, model.devices))}; {machines}",
        f"- Versions: {', '.join(versions)}",
    ]
    if shipment.pruned:
        loss = evidence.get("pruning_loss")
        lost = f", at a mean loss of {loss['mean']:.4f} (worst {loss['max']:.4f})" if loss else ""
        lines.append(f"- The catalog has since been pruned by {len(shipment.pruned):,} kernels{lost}")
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
