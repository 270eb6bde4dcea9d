"""A problem to show wherever one is needed as an example."""

from typing import Any

EXAMPLE_PROBLEM: dict[str, Any] = {
    "op": "conv_dgrad", "dtype": "bf16", "layout": "NHWC", "n": 32, "c": 64, "k": 128, "input": [56, 56],
    "filter": [3, 3], "pad": [1, 1],
}  # fmt: skip
