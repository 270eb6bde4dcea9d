"""Small models made by hand, as ours and in each form of hipDNN's `model.bin`."""

import hashlib
import json

import flatbuffers
import numpy as np

from helpers.hipdnn_tree import header, id_of
from kernelrank.core.expr.infix import parse
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.trees import Ensemble
from kernelrank.hipdnn.descriptors.catalog import engine_catalog
from kernelrank.hipdnn.descriptors.engine import load_engine
from kernelrank.hipdnn.descriptors.tree import Tree
from kernelrank.hipdnn.descriptors.uhd import features_hash
from kernelrank.models.model import Model

MI355X = DeviceInfo("MI355X", "gfx950", 256)
FEATURES = (
    "kernel.tile_m",
    "kernel.block_w",
    "kernel.pipeline == 'mem'",
    "value_or_default(ceil_div(n * hi * wi, kernel.tile_m) * ceil_div(c / groups, kernel.tile_n), -1)",
    "flops / bytes / device.cu_count",
    "y * x + stride_h",
)
THRESHOLDS = ([0, 32, 128], [4, 8], [0.5], [0, 10, 100, 1000], [0.05, 0.5], [3, 10, 11])


def ensemble(stumps, base=0.0):
    """From (feature, threshold, left leaf, right leaf)."""
    feature = np.array([[f, -1, -1] for f, *_ in stumps], dtype=np.int32).ravel()
    nodes = np.arange(len(feature), dtype=np.int32)
    left, right = (np.where(feature < 0, -1, nodes + step).astype(np.int32) for step in (1, 2))
    return Ensemble(
        nodes[::3], feature, np.array([s[1:] for s in stumps], dtype=float).ravel(), left, right, base
    )


def model_for(root, seed=0, features=FEATURES, thresholds=THRESHOLDS, op="conv_dgrad", **fields):
    """Random stumps on `features`, over the tree's kernels."""
    random = np.random.default_rng(seed)
    stumps = [(f, t, *random.normal(size=2)) for f, values in enumerate(thresholds) for t in values]
    catalog = engine_catalog(load_engine(Tree(root)), op)
    settings = {"trees": ensemble(stumps, 0.25), "revisions": ("0123456789abcdef",), "devices": (MI355X,)}
    return Model(catalog, {text: parse(text) for text in features}, **settings | fields)


class Writer:
    """Writes a table from {slot: value}: arrays, text, lists of tables, tables, and (type name, number)."""

    def __init__(self):
        self.builder = flatbuffers.Builder(0)

    def _offset(self, value):
        if isinstance(value, dict):
            return self._table(value)
        if isinstance(value, str):
            return self.builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return self.builder.CreateNumpyVector(value)
        offsets = [self._offset(item) for item in value]
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return self.builder.EndVector()

    def _table(self, fields):
        offsets = {slot: self._offset(v) for slot, v in fields.items() if not isinstance(v, tuple)}
        self.builder.StartObject(20)
        for slot, value in fields.items():
            if slot in offsets:
                self.builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
            else:
                getattr(self.builder, f"Prepend{value[0]}Slot")(slot, value[1], None)
        return self.builder.EndObject()

    def finish(self, fields):
        self.builder.Finish(self._table(fields), b"HGBM")
        return bytes(self.builder.Output())


def nodes(features, thresholds, left, right, leaves):
    arrays = (features, thresholds, left, right, leaves)
    return {slot: np.array(a, dtype=t) for slot, (a, t) in enumerate(zip(arrays, "idiid", strict=True))}


def stump(feature, threshold, low, high):
    return nodes([feature, -1, -1], [threshold, 0, 0], [1, -1, -1], [2, -1, -1], [0, low, high])


def union(slot, tag, values, dtype):
    return {slot: ("Uint8", tag), slot + 1: {0: np.array(values, dtype=dtype)}}


def model_bin(trees, feature_count, hashed="sha256:0", more=None):
    return Writer().finish({0: trees, 1: ("Int32", feature_count), 2: hashed, **(more or {})})


def install(descriptors, signature, trees, more=None, arch="default", **changes):
    """Put a model from another tool into the tree, and list it."""
    hashed = features_hash(signature, changes.get("categorical_encoding"))
    data, engine = model_bin(trees, len(signature), hashed, more), descriptors.read("ued")["id"]
    links = {"ued": engine, "kmd": id_of("fields")}
    document = (
        header(f"theirs {arch} {changes.get('score')}")
        | {
            "adapter": "tree_data",
            "features_signature": signature,
            "features_hash": hashed,
            "trained_against": {kind: {"id": i, "revision": "1.0"} for kind, i in links.items()}
            | {"umd": [{"id": id_of("matcher"), "revision": "1.0"}]},
            "objective": "max",
            "score": {"metric": "tflops", "calibrated": True, "transform": "log"},
            "tree_data": {"artifact": "model.bin", "hash": hashlib.sha256(data).hexdigest()},
        }
        | changes
    )
    folder = (
        descriptors.root
        / "heuristics"
        / engine
        / "sort_kernel_catalog"
        / arch
        / document["score"].get("metric", "")
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.bin").write_bytes(data)
    (folder / "heuristic.uhd.json").write_text(json.dumps(document))
    with descriptors.edit("ued") as ued:
        ued["sort_kernel_catalog"].setdefault(arch, []).append(document["id"])
    return document["id"]
