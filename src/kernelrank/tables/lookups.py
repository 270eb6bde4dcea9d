"""How a library gets from a size, such as M, to one of a table's keys."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

Key = int | str


class Lookup(ABC):
    """`rounds` is false where a key serves only its own size.

    A lookup that `must_hit` has no default to fall back on once the table exists, so the table has to serve
    every size. Its `landmarks` are sizes that reach the keys that it cannot do without.
    """

    rounds = True
    must_hit = False
    landmarks: tuple[int, ...] = ()

    @abstractmethod
    def find(self, size: int, keys: Collection[Key]) -> Key | None:
        """The key that the library takes, of `keys` in the order of the file."""

    @abstractmethod
    def own_key(self, size: int) -> Key:
        """The key that serves `size` whatever others there are."""

    def place(self, key: Key) -> float:
        """Where the key goes in a file, in the order of the sizes that it serves."""
        return int(key)


class Nearest(Lookup):
    """The key with the least distance wins, and of two the earlier one."""

    must_hit, landmarks = True, (1,)

    def find(self, size: int, keys: Collection[Key]) -> Key | None:
        return min(keys, key=lambda key: abs(int(key) - size), default=None)

    def own_key(self, size: int) -> Key:
        return size


class FirstPresent(Lookup):
    """The library tries some keys in turn. With `fine_keys`, many lie between two sizes that a search weighs."""

    fine_keys = False

    @abstractmethod
    def tries(self, size: int) -> list[Key]: ...

    def find(self, size: int, keys: Collection[Key]) -> Key | None:
        return next((key for key in self.tries(size) if key in keys), None)

    def own_key(self, size: int) -> Key:
        return self.tries(size)[0]

    def options(self, size: int, exact: bool, present: Collection[Key]) -> list[Key]:
        """The keys that a search may give `size`. Up to a key that is sure to be there, they must form a tree.

        A size that is not `exact` stands for those around it, and so gets no key that serves it alone.
        """
        return self.tries(size)

    def required(self, present: Collection[Key]) -> list[Key]:
        return []


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Exact(FirstPresent):
    rounds = False

    def tries(self, size: int) -> list[Key]:
        return [size]


@dataclass(frozen=True)
class Padded(FirstPresent):
    """AITER's GEMMs: M itself, M rounded up a little, then a power of two. A `wide` GEMM's stop at 8,192."""

    wide: bool
    fine_keys = True

    def tries(self, size: int) -> list[Key]:
        step = 16 if size <= 256 else 32 if size <= 1024 else 64 if size <= 4096 else 128
        return [size, -(-size // step) * step, 8192 if self.wide and size > 8192 else _power_of_two(size)]

    def options(self, size: int, exact: bool, present: Collection[Key]) -> list[Key]:
        """Up to 8, the power of two comes after 16, so it would serve only a table that lacks 16."""
        return list(dict.fromkeys(self.tries(size)[not exact : 2 if size <= 16 else 3]))


class PowersOfTwo(FirstPresent):
    """AITER's fused MoE."""

    def tries(self, size: int) -> list[Key]:
        return [131072, 32768] if size >= 131072 else [min(_power_of_two(size), 32768)]


@dataclass(frozen=True)
class Bounds(FirstPresent):
    """AITER's Triton GEMMs: the least upper bound, else the greatest lower bound, else `any`."""

    bounds: tuple[int, ...] = (1, *(2**power for power in range(2, 14)))
    must_hit, landmarks = True, (1, 8193)

    def tries(self, size: int) -> list[Key]:
        upper = [f"M_LEQ_{bound}" for bound in self.bounds if size <= bound]
        return [*upper, *(f"M_GEQ_{bound}" for bound in reversed(self.bounds) if size >= bound), "any"]

    def options(self, size: int, exact: bool, present: Collection[Key]) -> list[Key]:
        return [key for key in self.tries(size) if key in present or not str(key).startswith("M_GEQ")]

    def place(self, key: Key) -> float:
        kind, _, bound = str(key).rpartition("_")
        return -1 / int(bound) if kind == "M_LEQ" else int(bound) if kind else math.inf

    def required(self, present: Collection[Key]) -> list[Key]:
        """With the last upper bound in place, a file's lower bounds serve only the sizes above it."""
        lower = any(str(key).startswith("M_GEQ") for key in present)
        return ["any", *[f"M_LEQ_{self.bounds[-1]}"] * lower]


class Thirds(FirstPresent):
    """AITER's Triton MoE."""

    KEYS = ("small_M", "medium_M", "large_M")
    must_hit, landmarks = True, (1, 256, 1024)

    def tries(self, size: int) -> list[Key]:
        return [self.KEYS[(size >= 256) + (size >= 1024)]]

    def place(self, key: Key) -> float:
        return self.KEYS.index(str(key))

    def required(self, present: Collection[Key]) -> list[Key]:
        return [*self.KEYS]
