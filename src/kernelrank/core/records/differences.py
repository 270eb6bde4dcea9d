"""What differs between two revisions."""

from dataclasses import dataclass

from kernelrank.core.files import canonical_json
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.revision import Revision


@dataclass(frozen=True)
class Differences:
    """`conditions` gives the two values of each that differs. The rest list labels.

    `rebuilt` have another binary or plan, `knobs` other knobs, and `rules` serve by other rules.
    """

    conditions: dict[str, tuple[str, str]]
    added: list[str]
    removed: list[str]
    rebuilt: list[str]
    knobs: list[str]
    rules: list[str]

    @property
    def instances(self) -> dict[str, list[str]]:
        """The kinds of change that occur, in words."""
        kinds = {
            "added": self.added,
            "removed": self.removed,
            "rebuilt": self.rebuilt,
            "with other knobs": self.knobs,
            "with other rules": self.rules,
        }
        return {kind: labels for kind, labels in kinds.items() if labels}

    def __str__(self) -> str:
        changes = [
            f"{name} {new or 'unstated'}, not {old or 'unstated'}"
            for name, (old, new) in self.conditions.items()
        ]
        changes += [f"instances {kind}: {len(labels):,}" for kind, labels in self.instances.items()]
        return "; ".join(changes) or "nothing"


def _conditions(revision: Revision) -> dict[str, str]:
    stated = revision.conditions
    return {
        "operation": revision.catalog.op,
        "device": str(stated.device),
        **{name: value for name, value in vars(stated).items() if name != "device"},
    }


def _requirements(instance: Instance) -> list[str]:
    return sorted(canonical_json(rule.require) for rule in instance.rules)


def differences(old: Revision, new: Revision) -> Differences:
    before, after = _conditions(old), _conditions(new)
    both = [(old.catalog[i.label], i) for i in new.catalog.instances if i.label in old.catalog.index]
    return Differences(
        conditions={name: (before[name], after[name]) for name in before if before[name] != after[name]},
        added=[label for label in new.catalog.labels if label not in old.catalog.index],
        removed=[label for label in old.catalog.labels if label not in new.catalog.index],
        rebuilt=[a.label for a, b in both if a.digest != b.digest],
        knobs=[a.label for a, b in both if dict(a.knobs) != dict(b.knobs)],
        rules=[a.label for a, b in both if _requirements(a) != _requirements(b)],
    )
