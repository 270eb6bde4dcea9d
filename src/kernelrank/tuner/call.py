"""One call with a new key, which the tuner may repeat with any config."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kernelrank.backends.python.configs import Config, settings


class Call:
    """`owner` is the decorated object, which has the attributes of Triton's autotuner.

    `named` has the arguments by name, and `sizes` names those outside the key that belong to the problem.
    """

    compiler = ""
    sizes: frozenset[str] = frozenset()

    def __init__(
        self, owner: Any, args: Sequence[Any], kwargs: Mapping[str, Any], named: Mapping[str, Any]
    ) -> None:
        self.owner, self.args, self.kwargs, self.named = owner, args, kwargs, named

    def candidates(self) -> list[Config]:
        """The configs that the user's pruning leaves."""
        raise NotImplementedError

    def run(self, config: Config) -> object:
        """Without any hook. It returns what the function returned."""
        raise NotImplementedError

    def hook_arguments(self, config: Config) -> dict[str, Any]:
        return {**self.named, **self.kwargs, **settings(config)}

    def compile(self, configs: Sequence[Config]) -> None:
        """Only a head start: what goes wrong shows when the config runs."""

    def loads(self, config: Config) -> bool:
        """False if it is known, without running it, that the config cannot be launched."""
        return True

    def blocks(self, config: Config) -> float:
        """The size of the grid, or NaN."""
        return math.nan
