"""The HTTP client as the ranker hook of another dispatcher.

kernelrank serve MODEL &
python examples/ranker_hook.py http://127.0.0.1:8321 LABEL LABEL...
"""

import functools
import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernelrank.serving import Client, EndpointError

Ranker = Callable[[Mapping[str, Any], Sequence[str]], list[str]]


def ranker_hook(url: str) -> Ranker:
    """A function from a problem and the kernels that can run it to their order, best first."""
    client = Client(url, timeout_s=1)

    @functools.lru_cache(maxsize=4096)  # a failure is not cached, so the next call asks again
    def ask(problem: str, candidates: tuple[str, ...]) -> list[str]:
        return client(json.loads(problem), candidates)

    def rank(problem: Mapping[str, Any], candidates: Sequence[str]) -> list[str]:
        try:
            return list(ask(json.dumps(problem, sort_keys=True), tuple(candidates)))
        except (EndpointError, ValueError) as error:  # it is down, or has no model for this problem
            logging.warning("keeping the dispatcher's own order: %s", error)
            return list(candidates)

    return rank


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    layer = {
        "op": "conv_dgrad", "dtype": "bf16", "layout": "NHWC", "n": 32, "c": 64, "k": 128,
        "input": [56, 56], "filter": [3, 3], "pad": [1, 1],
    }  # fmt: skip
    print(*ranker_hook(sys.argv[1])(layer, sys.argv[2:]), sep="\n")
