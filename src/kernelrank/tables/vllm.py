"""vLLM's and SGLang's files for block GEMM and MoE, in which the nearest M wins."""

import re
from collections.abc import Hashable
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

from kernelrank.core.errors import InputError, brief
from kernelrank.core.records.catalog import Instance
from kernelrank.core.records.device import PRODUCTS, names_product
from kernelrank.core.records.problem import Problem
from kernelrank.formats.layouts import config_file_name, config_file_parts
from kernelrank.tables.format import (
    WHOLE,
    Changes,
    Config,
    Entry,
    Layer,
    Table,
    plain,
)
from kernelrank.tables.lookups import Key, Nearest
from kernelrank.tables.triton_json import (
    COMMON_SETTINGS,
    GEMM_FACTS,
    MOE_FACTS,
    MOE_ROUTES,
    JsonFormat,
    stage_config,
)


class _ByNearestM(JsonFormat):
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
    FACTS = GEMM_FACTS | {"device_name": ""}
    NEEDS = f"{JsonFormat.NEEDS}, of which the last divides the block of scales"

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
    FACTS = MOE_FACTS | {"device_name": ""}
    ROUTES = MOE_ROUTES
    TAKES = (*COMMON_SETTINGS, "SPLIT_K", "USE_TMA")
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
            {key: stage_config(entry, stage) for key, entry in entries.items()} for stage in ("up", "down")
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
