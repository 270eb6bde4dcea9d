"""The config files of AITER's Triton kernels."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.tables.format import (
    WHOLE,
    Config,
    Entry,
    Group,
    Layer,
    Table,
)
from kernelrank.tables.lookups import Bounds, Key, Thirds
from kernelrank.tables.triton_json import GEMM_FACTS, MOE_FACTS, MOE_ROUTES, JsonFormat


class AiterTritonGemm(JsonFormat):
    """A file for one N and K replaces the kernel's default file, and must lie beside it."""

    FACTS = GEMM_FACTS | {"B": "batch", "gfx": ""}
    TAKES, REQUIRED, LOOKUP = None, (), Bounds()
    DEFAULTS: ClassVar = {"GROUP_SIZE_M": 1, "NUM_KSPLIT": 1, "cache_modifier": None}
    _OWN_BOUNDS: ClassVar = {
        "FF-A16W16-fused": (4, 8, 64, 4096),
        "GEMM-A16W16-gated": (64, 128, 256, 512, 2048),
        "GEMM-AFP4WFP4_PRESHUFFLED": tuple(sorted((31, *Bounds.bounds[1:]))),
        "BATCHED_GEMM-AFP4WFP4": tuple(sorted((320, *Bounds.bounds[1:]))),
    }
    _NAME = re.compile(r"(?:gfx\w+-)?(.*(?:GEMM|FF)-.+?)(?:-B=\d+)?(?:-N=\d+-K=\d+)?\.json")

    @cached_property
    def kernel(self) -> str:
        """The name under which the kernel asks for its config."""
        found = self._NAME.fullmatch(self.source.out.name)
        names = {self._usual_kernel(problem) for problem in self.source.problems}
        name = self.source.name or (found and found[1]) or (names.pop() if len(names) == 1 else "")
        if self.instances and not re.fullmatch(r"[\w-]+", name):
            raise InputError("name the kernel as AITER's files do, as in --name GEMM-A8W8_BLOCKSCALE")
        return name

    def _usual_kernel(self, problem: Problem) -> str:
        dtype = canonical_dtype(str(self.fact(problem, "dtype", "")))
        if dtype in ("bf16", "fp16"):
            return "GEMM-A16W16"
        blocks = self.block_shape(problem, "128x128" if "block" in problem.op else "")
        return "" if dtype == "fp4" else "GEMM-A8W8_BLOCKSCALE" if blocks else "GEMM-A8W8" if dtype else ""

    def lookup(self, group: Group) -> Bounds:
        return Bounds(self._OWN_BOUNDS.get(self.kernel, Bounds.bounds))

    def is_name(self, name: str) -> bool:
        return name == "DEFAULT.json" or bool(self._NAME.fullmatch(name))

    def parse_key(self, text: str) -> Key | None:
        return text if re.fullmatch(r"any|M_[LG]EQ_[1-9]\d{0,8}", text) else None

    def read(self, path: Path) -> Table:
        table, named = super().read(path), self._NAME.fullmatch(path.name)
        lookup = Bounds(self._OWN_BOUNDS.get(named[1] if named else self.kernel, Bounds.bounds))
        tried = {*lookup.tries(1), *lookup.tries(lookup.bounds[-1])}
        table.unused += [f"the key {key} is never tried" for key in table.groups[()] if key not in tried]
        return table

    def config(self, instance: Instance) -> Config | None:
        config = super().config(instance)
        if config and "SPLIT_K" in config:
            config = {name: v for name, v in config.items() if name != "SPLIT_K"} | {
                "NUM_KSPLIT": config["SPLIT_K"]
            }
        return self.within_scales(config, exactly=True) if self.kernel == "GEMM-A8W8_BLOCKSCALE" else config

    def identity(self, config: Config) -> str:
        """The wrapper works out the groups for itself."""
        stated = {name: v or None for name, v in config.items() if name not in ("GROUP_K", "GROUP_N")}
        return super().identity({**self.DEFAULTS, **stated})

    @cached_property
    def _default(self) -> Path:
        """The first default file that there is, in AITER's order, or else the place for one in the older layout."""
        out = self.source.out.parent if self.source.out.suffix == ".json" else self.source.out
        nested = f"gemm/{self.kernel.lower().replace('-', '_')}/DEFAULT.json"
        flat = f"{self.arch()}-{self.kernel}.json"
        places = [out / self.arch() / backend / nested for backend in ("triton", "gluon")]
        places += [out / "gemm" / flat, out / "DEFAULT.json", out / flat]
        return next((path for path in places if path.is_file()), places[2 if (out / "gemm").is_dir() else -1])

    def folder(self) -> Path:
        return self._default.parent

    def files(self) -> list[Path]:
        out = self.source.out
        return (
            [out] if out.is_file() else sorted(p for p in out.rglob("*.json") if self._NAME.fullmatch(p.name))
        )

    def layers(self, problem: Problem) -> list[Layer]:
        batch = self.whole(problem, "B", 1)
        if batch > 1 and not self.kernel.startswith("BATCHED"):
            raise InputError(f"{self.kernel} is not batched")
        sizes = f"-B={batch}" * (self.kernel == "BATCHED_GEMM-A16W16")
        sizes += f"-N={self.whole(problem, 'N')}-K={self.whole(problem, 'K')}"
        prefix = "" if self._default.name == "DEFAULT.json" else f"{self.arch()}-"
        return [Layer(self.path(f"{prefix}{self.kernel}{sizes}.json"), (), ((WHOLE, self.series(problem)),))]

    def consulted(self, table: Table, group: Group) -> Mapping[Key, Entry]:
        return (table if table.text else self.read(self._default)).groups[()]

    def usage(self, path: Path) -> str:
        if self._default.is_file():
            return f"AITER reads them in place of {self._default.name}, if this folder is the installed package's."
        return f"AITER reads them only beside the default file of {self.kernel}: pass --out aiter/ops/triton/configs"


class AiterTritonMoe(JsonFormat):
    """One file serves every layer of a type."""

    FACTS = MOE_FACTS | {"gfx": ""}
    ROUTES, LOOKUP = MOE_ROUTES, Thirds()

    def is_name(self, name: str) -> bool:
        return bool(re.fullmatch(r"gfx\w+-MOE-\w+\.json", name))

    def parse_key(self, text: str) -> Key | None:
        return text if text in Thirds.KEYS else None

    def folder(self) -> Path:
        return self.source.out / "moe" if (self.source.out / "moe").is_dir() else self.source.out

    def layers(self, problem: Problem) -> list[Layer]:
        dtype = self.type_name(problem)
        kind = {"": "DEFAULT", "float32": dtype, "mxfp4_w4a4": "MX_FP4"}.get(dtype, dtype.upper())
        path = self.path(f"{self.arch()}-MOE-{kind}.json")
        return [Layer(path, (), stages) for _, stages in self.moe_stages(problem)]

    def usage(self, path: Path) -> str:
        return "AITER reads this file only from aiter/ops/triton/configs/moe/."
