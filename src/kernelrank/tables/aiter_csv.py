"""AITER's tuned CSVs, for its GEMMs and for fused MoE."""

import csv
import io
import math
import re
from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelrank.core.errors import InputError
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.dtypes import canonical_dtype
from kernelrank.core.records.problem import Problem
from kernelrank.formats.layouts import AITER_ARCH_BY_CUS, AITER_GEMM_TABLES, AITER_MOE_TABLE, AiterTable
from kernelrank.tables.format import WHOLE, Config, Entry, Group, Layer, Table, named, plain
from kernelrank.tables.lookups import Exact, Key, Lookup, Padded, PowersOfTwo
from kernelrank.tables.rows import Row, RowFormat, recorded

_TORCH_TYPES = {
    "fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn", "bf8": "float8_e5m2",
    "fp8_fnuz": "float8_e4m3fnuz", "bf8_fnuz": "float8_e5m2fnuz", "fp4": "float4_e2m1fn_x2",
}  # fmt: skip
_FLAGS = ("bias", "scaleAB", "bpreshuffle")  # spelled True and False


class _AiterCsv(RowFormat):
    """A prediction's `us` is inf, so that it loses to any measured row when AITER merges files."""

    SIZE: str

    @property
    @abstractmethod
    def layout(self) -> AiterTable: ...

    @abstractmethod
    def configs_in(self, row: Mapping[str, str]) -> Mapping[str, Config]: ...

    @abstractmethod
    def cells(self, entry: Entry) -> dict[str, str]:
        """The cells that say what to run."""

    def group_of(self, cells: Mapping[str, object]) -> Group:
        names = ("gfx", "cu_num", *self.layout.key)
        return tuple((name, plain(cells[name])) for name in names if name != self.SIZE)

    def device_cells(self) -> dict[str, object]:
        count = self.stated.get("cu_num", str(self.source.device.cu_count))
        if not count.isdecimal() or not int(count):
            raise InputError("the key holds the number of CUs, which is not known: pass --set cu_num=256")
        unknown = not self.source.device.arch and "gfx" not in self.stated
        return {"gfx": (unknown and AITER_ARCH_BY_CUS.get(int(count))) or self.arch(), "cu_num": count}

    def torch_type(self, dtype: object) -> str:
        """AITER's 8-bit floats on gfx942 are the FNUZ ones, however the timings name them."""
        if not (name := canonical_dtype(str(dtype))):
            return str(dtype)
        name += "_fnuz" * (name in ("fp8", "bf8") and self.device_cells()["gfx"] == "gfx942")
        return f"torch.{_TORCH_TYPES.get(name, name)}"

    def rows(self, lines: Sequence[str], table: Table) -> Iterator[Row]:
        (_, header), *records = _records(lines)
        if lacking := [name for name in ("cu_num", *self.layout.key) if name not in header]:
            raise InputError(
                f"it has no column {lacking[0]}, so AITER cannot read it as {self.file_name}: "
                "correct its header, or name another file"
            )
        for place, cells in records:
            row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            size, count = plain(row[self.SIZE]), plain(row["cu_num"])
            if len(cells) > len(header) or not size.isdecimal() or not count.isdecimal():
                table.faults.append(f"line {place.stop} does not fit the header")
            elif row.get("_tag") != "flydsl_fallback":
                if plain(row.get("gfx")) in ("", "0"):
                    row["gfx"] = AITER_ARCH_BY_CUS.get(int(count), self.source.device.arch)
                if int(size) < 1 or self.lookup(group := self.group_of(row)).own_key(int(size)) != int(size):
                    table.unused.append(
                        f"line {place.stop} is never used, as no {self.SIZE} is rounded to {size}"
                    )
                else:
                    yield place, group, int(size), Entry(self.configs_in(row), recorded(row.get("us", "")))

    def read(self, path: Path) -> Table:
        """By default AITER merges a table with its namesakes in `model_configs`, and refuses a key in two."""
        table, folder = super().read(path), path.absolute().parent
        stock = (folder.parent if folder.name == "model_configs" else folder) / self.file_name
        others = [stock, *sorted((stock.parent / "model_configs").glob(f"*{stock.stem}*.csv"))]
        others = [other for other in others if "untuned" not in other.name]
        if path.absolute() != stock and not (folder.name == "model_configs" and stock.stem in path.name):
            return table
        for other in (other for other in others if other != path.absolute()):
            for group, entries in super().read(other).groups.items():
                for key, entry in entries.items():
                    if places := table.places[group, key]:
                        table.faults.append(f"line {places[0].stop} repeats a key of {other}")
                    table.groups[group].setdefault(key, replace(entry, elsewhere=other))
        return table

    def spell(self, lines: Sequence[str], rows: Sequence[tuple[Group, Key, Entry]]) -> list[list[str]]:
        header, spelled = next(_records(lines))[1], []
        for group, key, entry in rows:
            chosen = self.cells(entry)
            if lacking := [
                n for n, cell in chosen.items() if n not in header and cell not in ("", "0", "ck")
            ]:
                raise InputError(f"{self.file} has no column {lacking[0]}: add it, or write a new file")
            cells = {name: str(value == "1") if name in _FLAGS else value for name, value in group}
            times = dict(
                zip(("us1", "us2"), [*entry.times_us, 0] if entry.times_us else [math.inf] * 2, strict=False)
            )
            times["us"] = sum(times.values())
            cells |= chosen | {self.SIZE: str(key)} | {name: str(round(us, 4)) for name, us in times.items()}
            text = io.StringIO()
            csv.writer(text).writerow(cells.get(name, "") for name in header)
            spelled.append([text.getvalue().removesuffix("\r\n")])
        return spelled

    def usage(self, path: Path) -> str:
        return (
            f"AITER reads it with {self.layout.variable}={path.absolute()}, or in its own configs folder. "
            "CK kernels that it has not built yet need AITER_REBUILD=1."
        )


def _records(lines: Sequence[str]) -> Iterator[tuple[range, list[str]]]:
    reader, start = csv.reader(lines), 0
    try:
        for cells in reader:
            if "".join(cells).strip() or not start:
                yield range(start, reader.line_num), cells
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f"line {start + 1} is not CSV ({error}): correct it") from None


def _kernel_name(instance: Instance) -> str:
    """A table that has no column for it has it at the start of the label."""
    return named(instance, "kernelName") or re.split("[,|]", instance.label)[0]


class AiterGemm(_AiterCsv):
    SIZE = "M"
    FACTS = {"M": "m", "N": "n", "K": "k", "B": "batch", "gfx": "", "cu_num": ""} | {
        "q_dtype_w": "q_dtype_w dtype_b dtype",
        "dtype": "dtype",
        "outdtype": "outdtype dtype_c dtype",
        **{flag: flag for flag in _FLAGS},
    }
    NEEDS = "AITER's kernelId or solidx, as its tuners write them with --profile_file"

    @cached_property
    def _stem(self) -> str:
        """Which of AITER's tables: from `--name`, the file's name, or else the kernels' names."""
        short = {stem.replace("_tuned", "").removesuffix("_gemm"): stem for stem in AITER_GEMM_TABLES}
        stated = (self.source.name or "").lower().removesuffix(".csv")
        found = (
            {short.get(stated, stated)}
            if stated
            else {s for s in short.values() if s in self.source.out.name}
        )
        if not found and any(named(instance, "solidx") for instance in self.instances):
            found = {short["bf16"]}
        if not found:
            names = [_kernel_name(instance) for instance in self.instances]
            starts = (max((s for s in short if name.startswith(s)), key=len, default="") for name in names)
            found = {short[start] for start in starts if start}
        if len(found) != 1 or not found <= AITER_GEMM_TABLES.keys():
            raise InputError(
                f"say which of AITER's tables this is, with --name and one of {', '.join(short)}"
            )
        return found.pop()

    @property
    def layout(self) -> AiterTable:
        return AITER_GEMM_TABLES[self._stem]

    @property
    def file_name(self) -> str:
        return f"{self._stem}.csv"

    def lookup(self, group: Group) -> Lookup:
        width = dict(group)["N"]
        return Exact() if "B" in self.layout.key else Padded(width.isdecimal() and int(width) > 4096)

    def layers(self, problem: Problem) -> list[Layer]:
        cells: dict[str, Any] = {name: self.whole(problem, name) for name in "NK"} | self.device_cells()
        cells["B"] = self.whole(problem, "B", 1)
        if cells["B"] > 1 and "B" not in self.layout.key:
            raise InputError(f"{self.file_name} has no batches")
        usual = {"scaleAB": "scaling" in problem.fields, "bpreshuffle": self.source.preshuffled}
        for name in self.layout.key:
            if name in _FLAGS:
                cells[name] = self.fact(problem, name, usual.get(name, False))
            elif "dtype" in name:
                cells[name] = self.torch_type(self.fact(problem, name))
        return [Layer(self.file, self.group_of(cells), ((WHOLE, self.series(problem)),))]

    def config(self, instance: Instance) -> Config | None:
        config = {name: named(instance, name) for name in self.layout.choice}
        if "kernelId" in config:
            config["kernelName"] = _kernel_name(instance)
        if "kernelId" in config and config.get("libtype") == "":
            name = config["kernelName"]
            config["libtype"] = "asm" if name.startswith("_ZN") else "cktile" if "cktile" in name else "ck"
        config["splitK"] = config["splitK"] or "0"
        return config if all(cell for name, cell in config.items() if name != "kernelName") else None

    def configs_in(self, row: Mapping[str, str]) -> Mapping[str, Config]:
        absent = {"libtype": "ck", "splitK": "0"}
        return {WHOLE: {name: plain(row.get(name)) or absent.get(name, "") for name in self.layout.choice}}

    def cells(self, entry: Entry) -> dict[str, str]:
        return dict(entry.configs[WHOLE])

    def opening(self) -> list[str]:
        *choice, name = self.layout.choice
        outcomes = "err_ratio,tflops,bw" if "solidx" in choice else "tflops,bw,errRatio"
        return [",".join(["gfx", "cu_num", *self.layout.key, *choice, "us", name, outcomes])]


class AiterMoe(_AiterCsv):
    """A row names the kernels of both stages under one `block_m` and `ksplit`, or one kernel for the layer."""

    SIZE = "token"
    FACTS = {name: name for name in AITER_MOE_TABLE.key} | {"gfx": "", "cu_num": ""}
    ROUTES = (("stage1", "stage2"), ("asm_1stage",), ("asm_1stage_xbf16",))
    NEEDS = "a kernel's name and its block_m, as in AITER's profile_fmoe.csv"

    @property
    def layout(self) -> AiterTable:
        return AITER_MOE_TABLE

    @property
    def file_name(self) -> str:
        return "tuned_fmoe.csv"

    def lookup(self, group: Group) -> Lookup:
        return PowersOfTwo()

    @cached_property
    def _stages(self) -> list[str]:
        known = {problem.fields.get("stage") for problem in self.source.problems}
        return [s for route in self.ROUTES for s in route if s in known or route == self.ROUTES[0]]

    def layers(self, problem: Problem) -> list[Layer]:
        cells = {name: self.fact(problem, name) for name in self.layout.key} | self.device_cells()
        cells |= {name: self.torch_type(cell) for name, cell in cells.items() if "dtype" in name}
        stages = tuple((stage, self.series(problem, "token", stage=stage)) for stage in self._stages)
        return [Layer(self.file, self.group_of(cells), stages)]

    def config(self, instance: Instance) -> Config | None:
        config = {"kernelName": _kernel_name(instance), "block_m": named(instance, "block_m")}
        return (
            config | {n: named(instance, n) or "0" for n in ("ksplit", "flat")} if config["block_m"] else None
        )

    def joint(self, instance: Instance) -> Hashable:
        """Kernels marked `v2` pass their values on in another layout."""
        return tuple(named(instance, name) or "0" for name in ("block_m", "v2", "ksplit"))

    def partner(self, first: Hashable, offered: Collection[Hashable]) -> Hashable:
        """AITER's tuner splits K only in the first stage, and times the second once for all splits."""
        assert isinstance(first, tuple)
        return first if first in offered else (*first[:2], "0")

    def configs_in(self, row: Mapping[str, str]) -> Mapping[str, Config]:
        shared = {name: plain(row.get(name)) or "0" for name in ("block_m", "ksplit", "flat")}
        first, second = (shared | {"kernelName": plain(row.get(f"kernelName{n}"))} for n in (1, 2))
        if plain(row.get("run_1stage")) == "1":
            inferred = "blockscaleBf16" in first["kernelName"]
            return {"asm_1stage" + "_xbf16" * (plain(row.get("xbf16", inferred)) == "1"): first}
        return {
            "stage1": first,
            "stage2": second | ({} if self.identity(second) in self.index else {"ksplit": "0"}),
        }

    def cells(self, entry: Entry) -> dict[str, str]:
        (stage, first), *second = entry.configs.items()
        return {name: first[name] for name in ("block_m", "ksplit", "flat")} | {
            "kernelName1": first["kernelName"],
            "kernelName2": second[0][1]["kernelName"] if second else "Null",
            "run_1stage": "0" if second else "1",
            "xbf16": "1" if stage.endswith("xbf16") else "0",
        }

    def consulted(self, table: Table, group: Group) -> Mapping[Key, Entry]:
        """A second lookup takes the row of any activation."""
        rest = {part for part in group if part[0] != "act_type"}
        alike = [entries for other, entries in table.groups.items() if rest <= {*other}]
        return {key: e for entries in [*reversed(alike), table.groups[group]] for key, e in entries.items()}

    def opening(self) -> list[str]:
        stages = "us1,kernelName1,err1,us2,kernelName2,err2,us,run_1stage,xbf16,flat"
        return [",".join(["gfx", "cu_num", *self.layout.key, "block_m", "ksplit", stages, "tflops", "bw"])]
