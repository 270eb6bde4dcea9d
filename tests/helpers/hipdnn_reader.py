"""Ranks kernels from a descriptor tree's files as hipDNN does, one value at a time, with none of our code."""

import hashlib
import json
import math
from pathlib import Path

from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

from helpers import hipdnn_bench
from helpers.hipdnn_runtime import evaluate


def field(table, slot):
    return table.Offset(4 + 2 * slot)


def vector(table, slot, flags):
    return table.GetVectorAsNumpy(flags, field(table, slot)).tolist()


class Reader:
    def __init__(self, root):
        self.ued, self.kernels = hipdnn_bench.engine(root)
        listed = [i for ids in self.ued["sort_kernel_catalog"].values() for i in ids]
        found = {path: json.loads(path.read_text()) for path in Path(root).rglob("*.uhd.json")}
        ((path, self.uhd),) = [(p, u) for p, u in found.items() if u["id"] in listed and "tree_data" in u]
        assert self.uhd["trained_against"]["ued"]["id"] == self.ued["id"]
        assert (self.uhd["objective"], self.uhd["score"]["transform"]) == ("max", "log")
        data = (path.parent / self.uhd["tree_data"]["artifact"]).read_bytes()
        assert data[4:8] == b"HGBM" and hashlib.sha256(data).hexdigest() == self.uhd["tree_data"]["hash"]
        terms = {}
        text = json.dumps(self.uhd["features_signature"])
        self.signature = json.loads(text, object_hook=lambda term: terms.setdefault(json.dumps(term), term))
        text = json.dumps(self.signature, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
        model = Table(data, encode.Get(packer.uoffset, data, 0))
        hashed = "sha256:" + hashlib.sha256(text.encode()).hexdigest()[:16]
        assert hashed == self.uhd["features_hash"] == model.String(model.Pos + field(model, 2)).decode()
        assert model.GetSlot(6, 0, number_types.Int32Flags) == len(self.signature)
        self.base = model.GetSlot(10, 0.0, number_types.Float64Flags)
        start, count = model.Vector(field(model, 0)), model.VectorLen(field(model, 0))
        tables = [Table(data, model.Indirect(start + 4 * i)) for i in range(count)]
        whole, real = number_types.Int32Flags, number_types.Float64Flags
        kinds = list(enumerate((whole, real, whole, whole, real)))
        assert all(table.Vector(field(table, slot)) % 8 == 0 for table in tables for slot in (1, 4))
        self.trees = [[vector(table, slot, flags) for slot, flags in kinds] for table in tables]

    def raw(self, row):
        total = 0.0
        for features, thresholds, left, right, leaves in self.trees:
            node = 0
            while left[node] != -1:
                node = left[node] if row[features[node]] <= thresholds[node] else right[node]
            total += leaves[node]
        return total + self.base

    def rank(self, graph, candidates, device):
        """The names of `candidates`, best first. `device` has hipDNN's names, without their prefix."""
        shared = hipdnn_bench.graph_features(graph) | {f"device.{k}": v for k, v in device.items()}
        scored = []
        for kernel in self.kernels:
            if kernel["name"] in candidates:
                names = shared | {f"kernel.{knob}": kernel["metadata"][knob] for knob in self.ued["knobs"]}
                row = evaluate(self.signature, names)
                assert all(isinstance(value, int | float) for value in row), (
                    f"a null feature for {kernel['name']}"
                )
                result = math.exp(self.raw(row))
                assert 0 < result < math.inf
                scored.append((kernel["name"], result))
        return [
            name for name, _ in sorted(scored, key=lambda entry: -entry[1])
        ]  # ties stay in declared order
