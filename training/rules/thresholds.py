"""Fitted thresholds are as tight as the rows allow, so two of them can leave sizes that no instance serves."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernelrank.training.rules.pairs import Found, excluded_by


def _meeting(below: float, above: float) -> float:
    """The greatest size that stays with the lower instances. Real limits are mostly powers of two."""
    power = 2.0 ** math.ceil(math.log2(max(below, 1)))
    return min(power, above - 1) if power <= above else below


def joined(rules: Sequence[Found], shape: tuple[int, ...]) -> list[Found]:
    """`m <= 239` and `m >= 310` become `m <= 256` and `m >= 257`, if nothing else serves the sizes between."""
    result, by_field = list(rules), defaultdict[str, list[int]](list)
    for number, rule in enumerate(rules):
        if rule.span:
            by_field[rule.field].append(number)
    for numbers in by_field.values():
        spans = {n: span for n in numbers if (span := rules[n].span)}
        low, high = np.full(shape[0], -np.inf), np.full(shape[0], np.inf)
        for number, span in spans.items():
            np.maximum.at(low, rules[number].members, span[0])
            np.minimum.at(high, rules[number].members, span[1])
        otherwise = excluded_by([rule for n, rule in enumerate(rules) if n not in spans], shape) == 0
        by_low, voids = np.argsort(low, kind="stable"), set[tuple[float, float]]()
        for allowed in np.unique(otherwise[by_low], axis=1).T:
            starts, reach = low[by_low][allowed][1:], np.maximum.accumulate(high[by_low][allowed])[:-1]
            apart = starts > reach + 1
            voids.update(zip(reach[apart].tolist(), starts[apart].tolist(), strict=True))
        for below, above in sorted(voids):
            ends = [n for n, span in spans.items() if span == (-math.inf, below)]
            begins = [n for n, span in spans.items() if span == (above, math.inf)]
            last = _meeting(below, above) if ends and begins else below if begins else above - 1
            for number, bound in (*((n, last) for n in ends), *((n, last + 1) for n in begins)):
                test, old = result[number].text.rsplit(" ", 1)
                widest = (max if number in ends else min)(bound, float(old))
                result[number] = replace(result[number], text=f"{test} {widest:.14g}")
    return result
