"""What JSON files of Triton configs have in common: the settings, MoE layers, and reading and merging."""

import json
import math
import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import squash
from kernelrank.ops import language_models
from kernelrank.tables.format import (
    WHOLE,
    Changes,
    Config,
    Entry,
    Format,
    Group,
    Series,
    Table,
    read_text,
)
from kernelrank.tables.lookups import Key, Lookup

_TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
# The libraries' name for each setting, in their order, and other names that a knob may have.
_SETTINGS = {
    **{name: f"block_{name[-1]} tile_{name[-1]}" for name in _TILES},
    "GROUP_SIZE_M": "group_m",
    "num_warps": "warps",
    "num_stages": "stages",
    "waves_per_eu": "",
    "matrix_instr_nonkdim": "",
    "kpack": "",
    "SPLIT_K": "",
    "USE_TMA": "",
    "cache_modifier": "",
    "NUM_KSPLIT": "",
}
COMMON_SETTINGS = tuple(_SETTINGS)[:9]  # those that every one of these kernels takes
_SPELLINGS = {squash(other): name for name, others in _SETTINGS.items() for other in (name, *others.split())}
# What a config means where it leaves these out.
_UNSTATED = {"SPLIT_K": 1, "waves_per_eu": 0, "matrix_instr_nonkdim": 0, "kpack": 1, "USE_TMA": False}
_FROM_THE_BINARY = ("registers", "shared_bytes", "spill_bytes")

GEMM_FACTS = {"M": "m tokens", "N": "n", "K": "k", "dtype": "dtype", "block_shape": "block_shape scaling"}
MOE_FACTS = {
    "M": "tokens token num_tokens m batch_size",
    "E": "experts expert num_experts e",
    "N": "intermediate intermediate_size inter_dim width shard_intermediate_size n",
    "hidden": "hidden hidden_size model_dim",
    "dtype": "q_dtype_w dtype",
    "block_shape": "block_shape scaling",
}
MOE_ROUTES = (("up", "down"), (WHOLE,))
_TYPE_NAMES = {"bf16": "", "fp16": "", "fp32": "float32", "fp8": "fp8_w8a8", "fp8_fnuz": "fp8_w8a8"} | {
    "int8": "int8_w8a8",
    "int4": "int4_w4a16",
    "fp4": "mxfp4_w4a4",
}


class JsonFormat(Format):
    """A config's keys become the kernel's arguments, so only those in `TAKES` are written, or all if it is None."""

    NEEDS = "knobs for BLOCK_SIZE_M, BLOCK_SIZE_N and BLOCK_SIZE_K"
    TAKES: ClassVar[tuple[str, ...] | None] = COMMON_SETTINGS
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"GROUP_SIZE_M": 1}
    REQUIRED: ClassVar[tuple[str, ...]] = _TILES
    LOOKUP: ClassVar[Lookup]

    @abstractmethod
    def is_name(self, name: str) -> bool: ...

    @abstractmethod
    def parse_key(self, text: str) -> Key | None:
        """None for a key that the library passes over. A ValueError says why it would refuse one."""

    def lookup(self, group: Group) -> Lookup:
        return self.LOOKUP

    def folder(self) -> Path:
        return self.source.out

    def path(self, name: str) -> Path:
        """An `out` that ends in .json names one of the files, and the others are then left alone."""
        out = self.source.out
        if out.suffix == ".json" and out.name != name:
            raise InputError(f"the library looks for it in {name}: give --out that name, or a folder")
        if out.suffix != ".json" and out.is_file():
            raise InputError(f"{out} is a file: give --out a folder")
        return out if out.suffix == ".json" else self.folder() / name

    def files(self) -> list[Path]:
        if self.source.out.is_file():
            return [self.source.out]
        return sorted(path for path in self.folder().glob("*.json") if self.is_name(path.name))

    @cached_property
    def _not_taken(self) -> list[str]:
        knobs = {_SPELLINGS.get(squash(name), name) for instance in self.instances for name in instance.knobs}
        knobs = {name.partition("[")[0] for name in knobs}  # as in registers[head_dim=64]
        return sorted(knobs - {*self.TAKES, *_FROM_THE_BINARY}) if self.TAKES else []

    def config(self, instance: Instance) -> Config | None:
        config = {
            _SPELLINGS.get(squash(name), name): None if value == "None" else value
            for name, value in instance.knobs.items()
            if name.partition("[")[0] not in _FROM_THE_BINARY
        }
        if not all(type(config.get(name)) is int for name in _TILES):
            return None
        if others := self._not_taken:
            self.warn(
                f"the library's kernel has no setting for these knobs, so they are left out: {', '.join(others)}"
            )
        for name in self.DEFAULTS.keys() - config.keys():
            self.warn(f"no knob gives {name}, so it is written as {json.dumps(self.DEFAULTS[name])}")
        config = {**self.DEFAULTS, **config}
        return {name: config[name] for name in (*_SETTINGS, *config) if name in config and name not in others}

    def block_shape(self, problem: Problem, default: str = "") -> list[int]:
        """The N and K of the weights that share a scale. Of two operands' blocks, theirs is the greater."""
        stated = str(self.fact(problem, "block_shape", default))
        sides = [side for side in stated.lower().split("/") if side not in ("", "none", "row", "tensor")]
        blocks = [[int(extent) for extent in re.findall(r"\d+", side)] for side in sides]
        if any(len(block) != 2 or 0 in block for block in blocks):
            raise InputError(f"block_shape must be like 128x128, or none, not {brief(stated)}")
        return max(blocks, default=[])

    @cached_property
    def scale_depths(self) -> set[int]:
        return {shape[1] for shape in map(self.block_shape, self.source.problems) if shape}

    def within_scales(self, config: Config | None, exactly: bool = False) -> Config | None:
        """The kernels load one scale for each step along K, so a longer step gives wrong results."""
        if config is None:
            return None
        step, depths = config["BLOCK_SIZE_K"], self.scale_depths or {128}
        if step > 0 and all(step == d if exactly else d % step == 0 for d in depths):
            return config
        self.warn(
            f"configs with BLOCK_SIZE_K = {step} are left out, and are no part of the regret: the library's "
            f"kernel needs one that {'equals' if exactly else 'divides'} the block of scales, {min(depths)}"
        )
        return None

    def identity(self, config: Config) -> str:
        return super().identity({name: v for name, v in config.items() if _UNSTATED.get(name, ...) != v})

    def _document(self, path: Path, faults: list[str]) -> tuple[str, dict[str, Any]]:
        def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            repeated = [key for key, uses in Counter(key for key, _ in pairs).items() if uses > 1]
            faults.extend(
                f"the key {brief(key)} is repeated, and only its last entry counts" for key in repeated
            )
            return dict(pairs)

        text = read_text(path)
        try:
            document = json.loads(text or "{}", object_pairs_hook=unique)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: it is not valid JSON ({error}): correct it, or remove it") from None
        if not isinstance(document, dict):
            raise InputError(f"{path}: it is not a JSON object of configs: correct it, or remove it")
        return text, document

    def read(self, path: Path) -> Table:
        table = Table(path, "")
        table.text, document = self._document(path, table.faults)
        if not self.is_name(path.name):
            table.faults.append("the library looks for no file of this name")
        for text, config in document.items():
            try:
                if (key := self.parse_key(text)) is not None:
                    if not isinstance(config, dict) or not all(name in config for name in self.REQUIRED):
                        raise ValueError(f"holds no config with {', '.join(self.REQUIRED) or 'settings'}")
                    table.groups[()][key] = Entry({s: config for route in self.ROUTES for s in route})
            except ValueError as error:
                table.faults.append(f"the key {brief(text)} {error}")
        keys = table.groups[()]
        unserved = [size for size in self.LOOKUP.landmarks if self.lookup(()).find(size, keys) is None]
        if path.exists() and unserved:
            table.faults.append(f"no key serves M = {unserved[0]}")
        return table

    def _place(self, text: str) -> float:
        """What is not a key, such as a version, comes first."""
        with suppress(ValueError):
            if (key := self.parse_key(text)) is not None:
                return self.lookup(()).place(key)
        return -math.inf

    def merged(self, path: Path, configs: Mapping[Key, Config | None]) -> str:
        """The file with these keys set or removed, in its own indentation and line ends."""
        text, document = self._document(path, [])
        document |= {str(key): config for key, config in configs.items()}
        removed = {str(key) for key, config in configs.items() if config is None}
        ordered = sorted((key for key in document if key not in removed), key=self._place)
        indent = re.match(r"\s*\{\s*?\n([ \t]+)", text)
        written = (
            json.dumps({key: document[key] for key in ordered}, indent=indent[1] if indent else 4) + "\n"
        )
        return written.replace("\n", "\r\n") if "\r\n" in text else written

    def write(self, table: Table, changes: Changes) -> dict[Path, str]:
        configs = {key: stage_config(entry, "up") for key, entry in changes[()].items()}
        return {table.path: self.merged(table.path, configs)}

    def moe_stages(self, problem: Problem) -> list[tuple[int, tuple[tuple[str, Series], ...]]]:
        """The intermediate size and the stages of each MoE layer that has this problem.

        A `moe_gemm` is half a layer: the gate and up projections, from hidden size k to n, or the down projection.
        """
        if not _is_half_a_layer(problem) or "N" in self.stated:
            # The tuners of vLLM and SGLang count both the gate and the up projection under this name.
            both = squash(self.field_of(problem, "N") or "") == "shardintermediatesize"
            return [(self.whole(problem, "N") // (1 + both), ((WHOLE, self.series(problem)),))]
        n, k = problem.fields["n"], problem.fields["k"]
        readings = {(k, n // 2)} if n % 2 == 0 else set()
        readings.add((n, k))
        if "hidden" in self.stated:
            found = {layer for layer in readings if layer[0] == self.whole(problem, "hidden")}
        else:
            # The other product settles it. Failing that, the hidden size is the one that shards have in common.
            known = self._products[problem.fields["experts"], problem.fields["topk"]]
            uses = {size: sum(size in product for product in known) for size in (n, k)}
            found = {(h, w) for h, w in readings if {(2 * w, h), (h, w)} <= known}
            found = found or {(h, w) for h, w in readings if n == k or uses[h] > min(uses.values())}
        if not found:
            raise InputError(
                "it may be a layer's first product, with k the hidden size, or its second, with n: "
                "time both, or pass --set hidden=SIZE"
            )
        return [
            (w, (("up", self.series(problem, n=2 * w, k=h)), ("down", self.series(problem, n=h, k=w))))
            for h, w in sorted(found)
        ]

    @cached_property
    def _products(self) -> dict[tuple[int, int], set[tuple[int, int]]]:
        """By experts and top-k: each n and k among the problems, or in an open model."""
        listed = [p.fields for p in self.source.problems if _is_half_a_layer(p)]
        products = defaultdict(set)
        for fields in [*listed, *language_models.declared("moe_gemm").layers]:
            products[int(fields["experts"]), int(fields["topk"])].add((int(fields["n"]), int(fields["k"])))
        return products

    def type_name(self, problem: Problem, default: str = "bf16") -> str:
        stated = str(self.fact(problem, "dtype", default))
        name = _TYPE_NAMES.get(canonical_dtype(stated) or "", stated)
        if name and not re.fullmatch(r"float32|\w+_w\d+a\d+", name):
            raise InputError(
                f"{brief(stated)} is no type of these files: pass, for example, --set dtype=fp8_w8a8"
            )
        return name


def stage_config(entry: Entry | None, stage: str) -> Config | None:
    return None if entry is None else entry.configs.get(stage) or entry.configs[WHOLE]


def _is_half_a_layer(problem: Problem) -> bool:
    return problem.op == "moe_gemm" and {"experts", "topk", "n", "k"} <= problem.fields.keys()
