"""JSON files of Triton configs, one file for each layer: vLLM's, SGLang's and AITER's."""

import json
import math
import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.device import PRODUCTS, names_product
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.formats.cells import squash
from kernelrank.formats.layouts import config_file_name, config_file_parts
from kernelrank.ops import language_models
from kernelrank.tables.format import (
    WHOLE,
    Changes,
    Config,
    Entry,
    Format,
    Group,
    Layer,
    Series,
    Table,
    plain,
    read_text,
)
from kernelrank.tables.lookups import Bounds, Key, Lookup, Nearest, Thirds

_TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
# The libraries' name for each setting, in their order, and other names that a knob may have.
_SETTINGS = {
    **{name: f"block_{name[-1]} tile_{name[-1]}" for name in _TILES},
    "GROUP_SIZE_M": "group_m",
    "SPLIT_K": "",
    "num_warps": "warps",
    "num_stages": "stages",
    "waves_per_eu": "",
    "matrix_instr_nonkdim": "",
    "kpack": "",
    "USE_TMA": "",
    "cache_modifier": "",
    "NUM_KSPLIT": "",
}
_SPELLINGS = {squash(other): name for name, others in _SETTINGS.items() for other in (name, *others.split())}
# What a config means where it leaves these out.
_UNSTATED = {"SPLIT_K": 1, "waves_per_eu": 0, "matrix_instr_nonkdim": 0, "kpack": 1, "USE_TMA": False}
_FROM_THE_BINARY = ("registers", "shared_bytes", "spill_bytes")

_GEMM_FACTS = {"M": "m tokens", "N": "n", "K": "k", "dtype": "dtype", "block_shape": "block_shape scaling"}
_MOE_FACTS = {
    "M": "tokens token num_tokens m batch_size",
    "E": "experts expert num_experts e",
    "N": "intermediate intermediate_size inter_dim width n",
    "hidden": "hidden hidden_size model_dim",
    "dtype": "q_dtype_w dtype",
    "block_shape": "block_shape scaling",
}
_TYPE_NAMES = {"bf16": "", "fp16": "", "fp32": "float32", "fp8": "fp8_w8a8", "fp8_fnuz": "fp8_w8a8"} | {
    "int8": "int8_w8a8",
    "int4": "int4_w4a16",
    "fp4": "mxfp4_w4a4",
}


class _JsonFormat(Format):
    """A config's keys become the kernel's arguments, so only those in `TAKES` are written, or all if it is None."""

    NEEDS = "knobs for BLOCK_SIZE_M, BLOCK_SIZE_N and BLOCK_SIZE_K"
    TAKES: ClassVar[tuple[str, ...] | None] = tuple(_SETTINGS)[:-2]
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
        return out if out.suffix == ".json" else self.folder() / name

    def files(self) -> list[Path]:
        if self.source.out.is_file():
            return [self.source.out]
        return sorted(path for path in self.folder().glob("*.json") if self.is_name(path.name))

    def config(self, instance: Instance) -> Config | None:
        config = {
            _SPELLINGS.get(squash(name), name): None if value == "None" else value
            for name, value in instance.knobs.items()
            if name not in _FROM_THE_BINARY
        }
        if not all(type(config.get(name)) is int for name in _TILES):
            return None
        if others := [name for name in config if self.TAKES and name not in self.TAKES]:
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
        step, depths = config["BLOCK_SIZE_K"] if config else 0, self.scale_depths or {128}
        return config if step and all(step == d if exactly else d % step == 0 for d in depths) else None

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
        configs = {key: _config(entry, "up") for key, entry in changes[()].items()}
        return {table.path: self.merged(table.path, configs)}

    def moe_stages(self, problem: Problem) -> list[tuple[int, tuple[tuple[str, Series], ...]]]:
        """The intermediate size and the stages of each MoE layer that has this problem.

        A `moe_gemm` is half a layer: the gate and up projections, from hidden size k to n, or the down projection.
        """
        if not _is_half_a_layer(problem) or "N" in self.stated:
            return [(self.whole(problem, "N"), ((WHOLE, self.series(problem)),))]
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


def _config(entry: Entry | None, stage: str) -> Config | None:
    return None if entry is None else entry.configs.get(stage) or entry.configs[WHOLE]


def _is_half_a_layer(problem: Problem) -> bool:
    return problem.op == "moe_gemm" and {"experts", "topk", "n", "k"} <= problem.fields.keys()


class _ByNearestM(_JsonFormat):
    LOOKUP = Nearest()
    SPACE: ClassVar[str] = ""  # in a name's block shape
    DROPPED: ClassVar[tuple[str, ...]] = ()

    def parse_key(self, text: str) -> Key | None:
        if text not in self.DROPPED and not re.fullmatch(r"0|[1-9]\d{0,17}", text):
            raise ValueError("is not a whole number")
        return None if text in self.DROPPED else int(text)

    def is_name(self, name: str) -> bool:
        parts = config_file_parts(name) or {}
        spaced = f",{self.SPACE}" + parts.get("block_shape", ",").partition(",")[2].strip()
        return ("E" if "E" in self.FACTS else "K") in parts and parts.get("block_shape", spaced).endswith(
            spaced
        )

    def device_name(self) -> str:
        name = self.stated.get("device_name", self.source.device.name)
        if "device_name" not in self.stated and name.upper() in PRODUCTS:
            name = f"AMD Instinct {name.upper()}"
        if "device_name" not in self.stated and not names_product(name):
            raise InputError(
                f"the file's name holds the GPU's, and the timings are from {self.source.device}: "
                "pass, for example, --set device_name=AMD_Instinct_MI355X"
            )
        return re.sub(r"[\s/,]+", "_", name)

    def spelled(self, block_shape: list[int]) -> str:
        return str(block_shape).replace(" ", self.SPACE) if block_shape else ""


class VllmGemm(_ByNearestM):
    FACTS = _GEMM_FACTS | {"device_name": ""}
    NEEDS = f"{_JsonFormat.NEEDS}, of which the last divides the block of scales"
    TAKES = tuple(name for name in _JsonFormat.TAKES or () if name not in ("SPLIT_K", "USE_TMA"))

    def config(self, instance: Instance) -> Config | None:
        return self.within_scales(super().config(instance))

    def layers(self, problem: Problem) -> list[Layer]:
        dtype, block_shape = self.type_name(problem, "fp8"), self.block_shape(problem, "128x128")
        if dtype not in ("fp8_w8a8", "int8_w8a8") or not block_shape or problem.fields.get("batch", 1) != 1:
            raise InputError("these files are for single products of 8-bit types with block scales")
        parts = {
            "N": self.whole(problem, "N"),
            "K": self.whole(problem, "K"),
            "device_name": self.device_name(),
        }
        name = config_file_name(parts | {"dtype": dtype, "block_shape": self.spelled(block_shape)})
        return [Layer(self.path(name), (), ((WHOLE, self.series(problem)),))]

    def usage(self, path: Path) -> str:
        return "vLLM reads these files only from vllm/model_executor/layers/quantization/utils/configs/."


class SglangGemm(VllmGemm):
    SPACE = " "

    def usage(self, path: Path) -> str:
        return "SGLang reads these files only from sglang/srt/layers/quantization/configs/."


class VllmMoe(_ByNearestM):
    FACTS = _MOE_FACTS | {"device_name": ""}
    ROUTES = (("up", "down"), (WHOLE,))
    DROPPED: ClassVar[tuple[str, ...]] = ("triton_version",)

    def parts(self, problem: Problem, width: int) -> dict[str, object]:
        dtype, block_shape = self.type_name(problem), self.block_shape(problem)
        if dtype == "fp8_w8a8" and self.fact(problem, "block_shape", "") == "":
            self.warn(
                "no block of scales is stated, so the names have none: --set block_shape=128x128 adds one"
            )
        parts = {"E": self.whole(problem, "E"), "N": width, "device_name": self.device_name()}
        return parts | {"dtype": dtype, "block_shape": self.spelled(block_shape)}

    def name(self, problem: Problem, width: int) -> str:
        parts = self.parts(problem, width)
        family = {"device_name": "NVIDIA_H200"} if "H200" in self.device_name().split("_") else {}
        return config_file_name(parts | family)

    def layers(self, problem: Problem) -> list[Layer]:
        return [Layer(self.path(self.name(problem, w)), (), stages) for w, stages in self.moe_stages(problem)]

    def usage(self, path: Path) -> str:
        return f"vLLM reads them with VLLM_TUNED_CONFIG_FOLDER={path.parent.absolute()}"


class SglangMoe(VllmMoe):
    """The down projection may have a file of its own, whose BLOCK_SIZE_M must be the first's at every M."""

    FACTS = VllmMoe.FACTS | {"per_channel_quant": "per_channel_quant", "triton_version": "", "down": ""}
    SPACE, DROPPED = " ", ()

    def config(self, instance: Instance) -> Config | None:
        config = super().config(instance)
        return self.within_scales(config) if self.scale_depths else config

    @property
    def _splits(self) -> bool:
        return plain(self.stated.get("down", True)).lower() not in ("0", "no")

    def joint(self, instance: Instance) -> Hashable:
        return (self.config(instance) or {})["BLOCK_SIZE_M"] if self._splits else instance.label

    def name(self, problem: Problem, width: int) -> str:
        """N is an extent of the stored weights, which for int4 are packed."""
        parts = self.parts(problem, width // 2 if self.type_name(problem) == "int4_w4a16" else width)
        per_channel = plain(self.fact(problem, "per_channel_quant", False)).lower() in ("1", "yes")
        return config_file_name(parts | {"per_channel_quant": per_channel})

    def folder(self) -> Path:
        if (version := self.stated.get("triton_version")) is None:
            return self.source.out
        if not re.fullmatch(r"\d+\.\d+\.\d+[\w+.]*", version):
            raise InputError(f"triton_version must be like 3.4.0, not {brief(version)}")
        return self.source.out / "configs" / f"triton_{version.replace('.', '_')}"

    def files(self) -> list[Path]:
        return sorted({path.with_name(path.name.replace("_down.json", ".json")) for path in super().files()})

    def read(self, path: Path) -> Table:
        table, second = super().read(path), super().read(_down(path))
        table.faults += [f"in its _down file, {fault}" for fault in second.faults if second.text]
        ups, downs = dict(table.groups[()]), second.groups[()]
        if downs and not ups:
            table.faults.append("there is only its _down file")
        for key in [*ups, *downs] if ups and downs else ():
            up, down = (
                found[self.LOOKUP.find(int(key), found) or 0].configs[WHOLE] for found in (ups, downs)
            )
            down = down if down["BLOCK_SIZE_M"] == up["BLOCK_SIZE_M"] else up  # writing mends the fault
            table.groups[()][key] = Entry({"up": up, "down": down} | ({WHOLE: up} if up == down else {}))
        # Each file's pick changes only after a midpoint between two of its keys.
        turns = {
            1,
            *(
                (a + b) // 2 + step
                for keys in (ups, downs)
                for a, b in pairwise(sorted(map(int, keys)))
                for step in (0, 1)
            ),
        }
        for size in sorted(turns) if ups and downs else ():
            picks = (found[self.LOOKUP.find(size, found) or 0] for found in (ups, downs))
            if len({str(pick.configs[WHOLE]["BLOCK_SIZE_M"]) for pick in picks}) > 1:
                table.faults.append(
                    f"at M = {size} its _down file has another BLOCK_SIZE_M, which SGLang refuses"
                )
                break
        return table

    def write(self, table: Table, changes: Changes) -> dict[Path, str]:
        """Both files get every key, so that they always pick together."""
        entries = {**table.groups[()], **changes[()]}
        ups, downs = (
            {key: _config(entry, stage) for key, entry in entries.items()} for stage in ("up", "down")
        )
        second = _down(table.path)
        files = {table.path: ups} | ({second: downs} if ups != downs or second.exists() else {})
        return {path: self.merged(path, configs) for path, configs in files.items()}

    def usage(self, path: Path) -> str:
        if path.parent.name.startswith("triton_") and path.absolute().parents[1].name == "configs":
            return f"SGLang reads them with SGLANG_MOE_CONFIG_DIR={path.absolute().parents[2]}"
        return (
            "SGLang reads them from $SGLANG_MOE_CONFIG_DIR/configs/triton_X_Y_Z/. "
            "--set triton_version=X.Y.Z makes that folder under --out."
        )


def _down(path: Path) -> Path:
    return path.with_name(f"{path.stem}_down.json")


class AiterTritonGemm(_JsonFormat):
    """A file for one N and K replaces the kernel's default file, and must lie beside it."""

    FACTS = _GEMM_FACTS | {"B": "batch", "gfx": ""}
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


class AiterTritonMoe(_JsonFormat):
    """One file serves every layer of a type."""

    FACTS = _MOE_FACTS | {"gfx": ""}
    ROUTES, LOOKUP = VllmMoe.ROUTES, Thirds()
    TAKES = VllmGemm.TAKES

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
