"""The files that name a BLAS solution for each exact GEMM: PyTorch's TunableOp and hipBLASLt's overrides.

A solution's number holds for one build of the library, so both files open with versions, which must match.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.problem import Problem
from kernelrank.formats.gemms import leading_dimensions
from kernelrank.tables.format import WHOLE, Config, Entry, Group, Layer, Series, Table, named, read_text
from kernelrank.tables.lookups import Exact, Key, Lookup
from kernelrank.tables.rows import Row, RowFormat, joined, recorded


class _BlasFormat(RowFormat):
    """The sizes are column-major, so the key's size is n, which is a linear layer's number of tokens."""

    def lookup(self, group: Group) -> Lookup:
        return Exact()

    @property
    def ids(self) -> Mapping[str, str]:
        return self.source.catalog.ids if self.source.catalog else {}

    def layers(self, problem: Problem) -> list[Layer]:
        if problem.op != "gemm":
            raise InputError(f"this file is for the operation gemm, not {problem.op}")
        return [Layer(self.file, self.group_of(problem.fields), ((WHOLE, Series.of(problem.fields, "n")),))]

    @abstractmethod
    def group_of(self, gemm: Mapping[str, Any]) -> Group: ...

    def require_same(self, what: str, ours: str | None, theirs: str) -> None:
        if ours and theirs and ours != theirs:
            raise InputError(
                f"its {what} is {brief(theirs)}, and that of the timings is {brief(ours)}. Solutions are numbered "
                "anew in each build: write a new file, or time that build"
            )


def _types(gemm: Mapping[str, Any], spellings: Mapping[str, str]) -> list[str]:
    """Of A, B and the output."""
    types = [gemm.get(name, gemm["dtype"]) for name in ("dtype", "dtype_b", "dtype_c")]
    if unknown := [name for name in types if name not in spellings]:
        raise InputError(f"this file has no name for {unknown[0]}")
    return [spellings[name] for name in types]


_TORCH_TYPES = {
    "fp64": "double", "fp32": "float", "fp16": "Half", "bf16": "BFloat16", "fp8": "Float8_e4m3fn",
    "bf8": "Float8_e5m2", "fp8_fnuz": "Float8_e4m3fnuz", "bf8_fnuz": "Float8_e5m2fnuz",
}  # fmt: skip
_VALIDATOR = "Validator,"
_WITH_TRANSPOSES = re.compile(r"(?<=^Gemm_Hipblaslt_)[NT]{2}_")  # as older releases name a solution


class TunableOp(_BlasFormat):
    """A prediction has no time."""

    FACTS: ClassVar = {"signature": ""}
    NEEDS = "a solution of TunableOp, or hipBLASLt's solution_index"

    @property
    def file_name(self) -> str:
        return "tunableop_results0.csv"

    @cached_property
    def _short(self) -> bool:
        """Whether signatures end after the sizes, as those of older releases do."""
        signatures = re.findall(r"(?m)^\w+TunableOp_\w+,(\w+)", read_text(self.file))
        usual = ("long" if "_ld_" in signatures[0] else "short") if signatures else self.ids.get("signature")
        if (style := self.stated.get("signature", usual or "long")) not in ("short", "long"):
            raise InputError(f"signature must be short or long, not {brief(style)}")
        return style == "short"

    def group_of(self, gemm: Mapping[str, Any]) -> Group:
        types, batched, bias = _types(gemm, _TORCH_TYPES), gemm["batch"] > 1, "bias" in gemm
        scaled = "scaling" in gemm or types[0].startswith("Float8")
        if (batched and (scaled or bias)) or (not scaled and len(set(types)) > 1):
            raise InputError("TunableOp has no GEMM of these types and options")
        kind = "ScaledGemm" if scaled else "GemmStridedBatched" if batched else "Gemm" + "AndBias" * bias
        operator = [f"{kind}TunableOp", *types[: 3 if scaled else 1], gemm["trans"]]
        parts = [gemm["trans"].lower(), gemm["m"], gemm["n"], gemm["k"], *["B", gemm["batch"]] * batched]
        if not self._short:
            parts += ["ld", *list(leading_dimensions(gemm).values())[:3]]
        if scaled and not self._short:
            bias_type = "Half" if types[2].startswith("Float8") else types[2]
            parts += ["rw", int(gemm.get("scaling") == "row"), "bias", bias_type if bias else None]
        return ("operator", "_".join(operator)), ("signature", "_".join(map(str, parts)))

    def config(self, instance: Instance) -> Config | None:
        index, solution = named(instance, "solution_index"), named(instance, "solution") or instance.label
        if re.fullmatch(r"Default|Gemm_\w+", solution):
            return {"solution": solution}
        return {"solution": f"Gemm_Hipblaslt_{index}"} if index.isdecimal() else None

    def rows(self, lines: Sequence[str], table: Table) -> Iterator[Row]:
        validators = {}
        for number, line in enumerate(lines):
            cells = line.split(",")
            size = re.match(r"[nt]{2}_\d+_(\d+)_\d", cells[1]) if len(cells) > 2 else None
            if line.startswith(_VALIDATOR) and len(cells) > 2:
                validators[cells[1]] = cells[2]
            elif size:
                group = ("operator", cells[0]), ("signature", cells[1])
                entry = Entry({WHOLE: {"solution": cells[2]}}, recorded([*cells, ""][3], 1000))
                yield range(number, number + 1), group, int(size[1]), entry
            elif line.strip():
                table.faults.append(f"line {number + 1} names no GEMM and solution")
        if "PT_VERSION" not in validators:
            raise InputError(
                "it has no line for the Validator PT_VERSION, so PyTorch rejects it: name another file"
            )
        for name, value in validators.items():
            self.require_same(name, self.ids.get(_VALIDATOR + name), value)
        if arch := validators.get("GCN_ARCH_NAME"):
            self.require_same("architecture", self.source.device.arch, arch.partition(":")[0])

    def opening(self) -> list[str]:
        lines = [
            f"{_VALIDATOR}{joined([name.removeprefix(_VALIDATOR), value])}"
            for name, value in self.ids.items()
            if name.startswith(_VALIDATOR)
        ]
        if not lines:
            raise InputError(
                "PyTorch rejects a file without its Validator lines, and the timings have none: run one GEMM on the "
                "target with PYTORCH_TUNABLEOP_ENABLED=1, and give --out the file that it writes"
            )
        return lines

    def spell(self, lines: Sequence[str], rows: Sequence[tuple[Group, Key, Entry]]) -> list[list[str]]:
        older = any(re.search(r",Gemm_Hipblaslt_[NT]{2}_", line) for line in lines)
        spelled = []
        for ((_, operator), (_, signature)), _, entry in rows:
            solution = entry.configs[WHOLE]["solution"]
            if older:
                solution = re.sub(r"^(Gemm_Hipblaslt_)(?=\d)", rf"\g<1>{operator[-2:]}_", solution)
            spelled.append(
                [joined([operator, signature, solution, *(f"{us / 1000:.6g}" for us in entry.times_us)])]
            )
        return spelled

    def identity(self, config: Config) -> str:
        return _WITH_TRANSPOSES.sub("", config["solution"]) if self._by_index else str(config["solution"])

    @cached_property
    def _by_index(self) -> bool:
        return not any(_WITH_TRANSPOSES.search(config["solution"]) for config in self.configs if config)

    def usage(self, path: Path) -> str:
        name = re.sub(r"\d+(?=\.\w+$)", "%d", path.name)
        return (
            "PyTorch reads it with PYTORCH_TUNABLEOP_ENABLED=1 PYTORCH_TUNABLEOP_TUNING=0 "
            f"PYTORCH_TUNABLEOP_FILENAME={path.absolute().with_name(name)}. "
            "It puts each GPU's number into that name, so each needs a copy."
        )


_BLAS_TYPES = {
    "fp64": "f64_r", "fp32": "f32_r", "fp16": "f16_r", "bf16": "bf16_r", "fp8": "f8_r", "bf8": "bf8_r",
    "fp8_fnuz": "f8_fnuz_r", "bf8_fnuz": "bf8_fnuz_r", "fp4": "f4_r", "int8": "i8_r", "int32": "i32_r",
}  # fmt: skip
_KEY = ("transA", "transB", "batch_count", "m", "n", "k", "a_type", "b_type", "c_type", "compute_type")
# Newer releases go by the header above each line. Older ones pass over it, and need these 37 cells in this order.
_HEADER = (
    "transA", "transB", "grouped_gemm", "batch_count", "m", "n", "k", "alpha", "lda", "stride_a", "beta", "ldb",
    "stride_b", "ldc", "stride_c", "ldd", "stride_d", "a_type", "b_type", "c_type", "d_type", "compute_type", "scaleA",
    "scaleB", "scaleC", "scaleD", "amaxD", "activation_type", "bias_vector", "bias_type", "rotating_buffer",
    "hipblaslt-Gflops", "hipblaslt-GB/s", "us", "solution_index", "gcnArchName", "CUs",
)  # fmt: skip
_VERSION = "Git Version: "


class Hipblaslt(_BlasFormat):
    """A prediction's `us` is inf. Cells outside the key are not read, and describe a plain GEMM."""

    FACTS: ClassVar = {"git_version": "", "compute_type": ""}
    NEEDS = "a solution_index above 0, as hipblaslt-bench prints it with --print_kernel_info"

    @property
    def file_name(self) -> str:
        return "hipblaslt_tuning.txt"

    @property
    def _version(self) -> str:
        return self.stated.get("git_version", self.ids.get("Git Version", ""))

    def group_of(self, gemm: Mapping[str, Any]) -> Group:
        # Timings keep one compute type for a whole file, in which other types may have had another.
        kept = self.ids.get("compute_type", "f32_r").removeprefix("c_")
        fits = gemm["dtype"] == "fp32" if kept == "xf32_r" else kept not in ("f64_r", "i32_r")
        usual = {"fp64": "f64_r", "int8": "i32_r"}.get(gemm["dtype"], kept if fits else "f32_r")
        compute = self.stated.get("compute_type", usual)
        cells = [
            *gemm["trans"],
            *(gemm[n] for n in ("batch", "m", "n", "k")),
            *_types(gemm, _BLAS_TYPES),
            compute,
        ]
        return tuple(zip(_KEY, map(str, cells), strict=True))

    def config(self, instance: Instance) -> Config | None:
        in_tunableop = re.fullmatch(r"Gemm_Hipblaslt_(?:[NT]{2}_)?(\d+)", named(instance, "solution"))
        index = in_tunableop[1] if in_tunableop else named(instance, "solution_index")
        return {"solution_index": index} if index.isdecimal() and int(index) else None

    def rows(self, lines: Sequence[str], table: Table) -> Iterator[Row]:
        if _VERSION not in lines[0]:
            raise InputError(
                f"its first line is not `{_VERSION}...`, so hipBLASLt ignores it: name another file"
            )
        self.require_same("Git Version", self._version, lines[0].partition(_VERSION)[2])
        for number, line in enumerate(lines):
            if number == 0 or not line.strip() or "transA" in line:
                continue
            headed = "transA" in lines[number - 1]
            header, cells = (
                lines[number - 1].strip().split(",") if headed else _HEADER,
                line.strip().split(","),
            )
            row = dict(zip(header, cells, strict=False))
            numbers = [row.get(name, "") for name in ("n", "solution_index")]
            if (
                len(cells) != len(header)
                or not {*_KEY} <= {*row}
                or not all(n.isdecimal() and int(n) for n in numbers)
            ):
                table.faults.append(
                    f"line {number + 1} is passed over: it lacks cells, or a solution_index above 0"
                )
                continue
            self.require_same(
                "architecture", self.source.device.arch, row.get("gcnArchName", "").partition(":")[0]
            )
            entry = Entry({WHOLE: {"solution_index": numbers[1]}}, recorded(row.get("us", "")))
            yield range(number - headed, number + 1), tuple((n, row[n]) for n in _KEY), int(numbers[0]), entry

    def opening(self) -> list[str]:
        if not self._version:
            raise InputError(
                "hipBLASLt ignores a file without its Git Version, and the timings have none: pass "
                "--set git_version=X, with what hipblaslt-bench prints as `hipBLASLt git version`"
            )
        return [joined([_VERSION + self._version])]

    def spell(self, lines: Sequence[str], rows: Sequence[tuple[Group, Key, Entry]]) -> list[list[str]]:
        spelled = []
        for group, _, entry in rows:
            cells: dict[str, Any] = dict(group)
            sizes = {name: int(cells[name]) for name in "mnk"}
            m, n, k = sizes.values()
            cells |= leading_dimensions(sizes | {"trans": cells["transA"] + cells["transB"]})
            cells |= {"stride_a": m * k, "stride_b": k * n, "stride_c": m * n, "stride_d": m * n, "alpha": 1}
            cells |= {"d_type": cells["c_type"], "bias_type": cells["c_type"], "activation_type": "none"}
            cells |= {"gcnArchName": self.source.device.arch, "CUs": self.source.device.cu_count}
            cells |= {**entry.configs[WHOLE], "us": f"{entry.times_us[0]:.6g}" if entry.times_us else "inf"}
            spelled.append([joined(_HEADER), joined([cells.get(name, 0) for name in _HEADER])])
        return spelled

    def usage(self, path: Path) -> str:
        return f"hipBLASLt reads it with HIPBLASLT_TUNING_OVERRIDE_FILE={path.absolute()}"
