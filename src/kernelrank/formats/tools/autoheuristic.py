"""The logs of PyTorch's AutoHeuristic: a line of JSON, then a table of features, a choice and its time in ms."""

import re

from kernelrank.formats.cells import unquoted
from kernelrank.formats.file import File
from kernelrank.formats.gemms import gemm_problem, strided_operands
from kernelrank.formats.problems import scalar_problem
from kernelrank.formats.reading import Reading
from kernelrank.formats.text import parse_json

NAME = "AutoHeuristic's log"

_METADATA = re.compile(r'\s*(\{.*"numerical_features".*\})[ \t]*\n(?=\s*[^\s{])')


def recognises(file: File) -> bool:
    return bool(_METADATA.match(file.head))


def read(file: File, reading: Reading) -> None:
    """Of the heuristics that PyTorch has, `mm` and `mixed_mm` choose a GEMM's kernel. Others are named scalars."""
    metadata, defaults = _METADATA.match(file.head), reading.defaults
    assert metadata
    name, table, reading.unit = str(parse_json(metadata[1]).get("name")), file.part(metadata.end()), "ms"
    roles = dict.fromkeys(table.sheet.names, "problem") | {"choice": "instance", "feedback": "time_ms"}
    for place, row in reading.rows(table, roles):
        label, time = str(row.pop("choice", "")), row.pop("feedback", None)
        with reading.at(place):
            if name in ("mm", "mixed_mm"):
                strides = [
                    [row[key] for i in "01" if (key := f"mat{side}_stride_{i}") in row] for side in "12"
                ]
                fields = strided_operands([row.get(size) for size in "mnk"], strides, defaults)
                problem = gemm_problem(
                    fields | {"dtype": row.get("mat1_dtype"), "dtype_b": row.get("mat2_dtype")}, defaults
                )
            else:
                problem = scalar_problem({**row, "op": defaults.op or name}, defaults)
            settings = re.findall(r"([A-Za-z][-A-Za-z]*)=([^_]+)", label)
            knobs = {knob.replace("-", "_"): unquoted(value) for knob, value in settings}
            tf32 = name == "mm" and str(row.get("using_tf32")) == "True"
            reading.time(problem, label, time, knobs, inputs="tf32" * tf32)
