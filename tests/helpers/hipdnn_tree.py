"""A descriptor tree that tests can change, the stand-in bench that serves it, and problems for both."""

import hashlib
import json
import os
import random
import shlex
import subprocess
import sys
import uuid
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from kernelrank.hipdnn.graphs.graph import graph_bytes
from kernelrank.ops.parse import parse_problem

NAME = "example:ConvDgrad"
KNOBS = {
    "kernel_family": 0,
    "tile_m": 0,
    "tile_n": 0,
    "tile_k": 0,
    "vector_size_a": 0,
    "pipeline": "direct",
    "block_w": 0,
}
BAKED = {"dtype": "bf16", "filter_h": 0, "filter_w": 0, "pad_h": 0, "cpg": 0, "kpg": 0}
TYPES = {int: "int", str: "string", float: "float", bool: "bool", list: "int_list"}


def id_of(name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def header(name):
    return {"version": "1.0", "id": id_of(name), "name": name}


class Descriptors:
    """A dgrad engine like AMD's: GEMM tiles, depthwise twins that share all their knobs, and a helper.

    `packaged` gives kernels the hashes of code objects and puts a provider library above the tree.
    """

    def __init__(self, folder, packaged=False, dtypes=("bf16",)):
        self.root, self.packaged = Path(folder) / "descriptors", packaged
        self.root.mkdir(parents=True)
        if packaged:
            (self.root.parent / "libhip_kernel_provider.so").write_bytes(b"provider 1")
        fields = [{"name": k, "type": TYPES[type(v)], "default_value": v} for k, v in (KNOBS | BAKED).items()]
        links = {"engine": id_of(NAME), "dispatch": id_of("launcher"), "matchers": [id_of("matcher")]}
        for kind, document in {
            "ued": header(NAME)
            | {"metadata": id_of("fields"), "sort_kernel_catalog": {"default": [id_of("fallback")]}}
            | {"knobs": list(KNOBS)},
            "kmd": header("fields") | {"fields": fields},
            "umd": header("matcher") | {"scope": "kernel", "match_symbol": "example.match"},
            "udd": header("launcher") | {"dispatch_symbol": "example.dispatch"},
            "uhd": header("fallback") | {"adapter": "native", "objective": "max", "native": {"symbol": "s"}},
            "kdp": header("pack") | links | {"arch": ["gfx950"], "kernelDescriptors": []},
        }.items():
            self.path(kind).write_text(json.dumps(document, indent=2) + "\n")
        kernels = {"transpose": {"kernel_family": 2}}
        for dtype in dtypes:
            for m, n, (pipeline, vector) in product(
                (32, 128, 256), (32, 128), (("mem", 1), ("mem", 8), ("compv3", 8))
            ):
                tile = {"tile_m": m, "tile_n": n, "tile_k": 32, "pipeline": pipeline, "vector_size_a": vector}
                kernels[f"{dtype}_{pipeline}_{m}x{n}_v{vector}"] = {"dtype": dtype, **tile}
            for size, width in product((3, 5), (4, 16)):
                baked = {"filter_h": size, "filter_w": size, "pad_h": size // 2, "cpg": 1, "kpg": 1}
                kernels[f"{dtype}_dw{size}_w{width}"] = {
                    "dtype": dtype,
                    "kernel_family": 1,
                    "block_w": width,
                    **baked,
                }
        self.add_kernels(kernels)

    def path(self, kind):
        """`ranker` and `model` are the files that `ship` writes."""
        shipped = {"ranker": "heuristic.uhd.json", "model": "model.bin"}
        if kind in shipped:
            return max(self.root.rglob(shipped[kind]), key=lambda path: path.stat().st_mtime_ns)
        return self.root / f"example.{kind}.json"

    def read(self, kind):
        return json.loads(self.path(kind).read_text())

    @contextmanager
    def edit(self, kind):
        path, document = self.path(kind), self.read(kind)
        yield document
        path.write_text(json.dumps(document, indent=2) + "\n")

    @contextmanager
    def edit_kernel(self, name):
        with self.edit("kdp") as pack:
            yield next(kernel for kernel in pack["kernelDescriptors"] if kernel["name"] == name)

    def _source(self, name, build):
        if not self.packaged:
            return {"kind": "rocke", "builder": name, "build": build}
        code = hashlib.sha256(f"{name} {build}".encode()).hexdigest()
        return {"kind": "kpack", "library": "example.kpack", "toc_key": name, "symbol": name, "sha256": code}

    def add_kernels(self, metadata_by_name):
        with self.edit("kdp") as pack:
            for name, metadata in metadata_by_name.items():
                pack["kernelDescriptors"].append(
                    header(name) | {"kernel_source": self._source(name, 1), "metadata": metadata}
                )

    def remove_kernels(self, names):
        with self.edit("kdp") as pack:
            pack["kernelDescriptors"] = [k for k in pack["kernelDescriptors"] if k["name"] not in names]

    def rebuild(self, name):
        with self.edit_kernel(name) as kernel:
            kernel["kernel_source"] = self._source(name, 2)

    def add_knob(self, name, default=0):
        with self.edit("kmd") as kmd, self.edit("ued") as ued:
            kmd["fields"].append({"name": name, "type": TYPES[type(default)], "default_value": default})
            ued["knobs"].append(name)

    def renew_engine_id(self):
        """What AMD's authors do when the catalog changes."""
        with self.edit("ued") as ued, self.edit("kdp") as pack:
            ued["id"] = pack["engine"] = id_of(ued["id"])

    def serve(self, *node_types, name=NAME):
        """Make it an engine for graphs that start with one of these nodes."""
        with self.edit("ued") as ued:
            ued |= {"name": name, "graph_match": {"native": " ".join(node_types)}}
        return self

    def split_into_slots(self):
        """A slot with no choice and two that have every third tile each, as in attention backward."""
        pack = self.read("kdp")
        tiles = [kernel for kernel in pack["kernelDescriptors"] if kernel["metadata"].get("tile_m")]
        self.path("kdp").unlink()
        with self.edit("ued") as ued:
            own = {key: ued.pop(key) for key in ("metadata", "sort_kernel_catalog", "knobs")}
            slots = [
                {"name": "prep", "metadata": own["metadata"]},
                {"name": "dq", **own},
                {"name": "dkdv", **own},
            ]
            ued |= {"version": "1.1", "shared_workspace": "ws.bytes", "slots": slots}
        for slot, kernels in {"prep": tiles[2:3], "dq": tiles[::3], "dkdv": tiles[1::3]}.items():
            own = pack | header(slot) | {"version": "1.1", "slot": slot, "kernelDescriptors": kernels}
            (self.root / f"{slot}.kdp.json").write_text(json.dumps(own))
        return self

    def snapshot(self):
        return {path: path.is_file() and path.read_bytes() for path in self.root.rglob("*")}


class Bench:
    """Installs the stand-in as `hipdnn_bench` in `folder`. `env` puts it on PATH and points it at `root`."""

    def __init__(self, folder, root, **setup):
        self.executable, self._setup = Path(folder) / "bin" / "hipdnn_bench", Path(folder) / "bench.json"
        self.executable.parent.mkdir(parents=True, exist_ok=True)
        # Imported, not run as a script, so that Python reuses its bytecode.
        start = (
            f"import os, sys; sys.path.append({str(Path(__file__).parents[1])!r}); from helpers import hipdnn_bench; "
            "sys.exit(hipdnn_bench.main(sys.argv[1:], os.environ))"
        )
        self.executable.write_text(
            f"#!/bin/sh\nulimit -c 0\nexport STAND_IN_BENCH={shlex.quote(str(self._setup))}\n"
            f'exec {shlex.join([sys.executable, "-IS", "-c", start])} "$@"\n'
        )
        self.executable.chmod(0o755)
        self.env = {
            "PATH": f"{self.executable.parent}:{os.environ['PATH']}",
            "HIPDNN_DESCRIPTOR_DIR": str(root),
        }
        self.set_up(**setup)

    def set_up(self, **setup):
        """Replace the stand-in's settings, and empty its log."""
        self._setup.write_text(json.dumps(setup))
        Path(f"{self._setup}.log").write_text("")

    @property
    def log(self):
        return [json.loads(line) for line in Path(f"{self._setup}.log").read_text().splitlines()]

    @property
    def launched(self):
        return [entry["kernel"] for entry in self.log if entry["kernel"]]

    def sweep(self, problem, *flags, engine=NAME):
        """What the bench prints for `problem`."""
        graph = self._setup.with_name("graph.json")
        graph.write_bytes(graph_bytes(problem))
        command = [self.executable, "--graph", graph, "--engine-name", engine, "--sweep", *flags]
        return subprocess.run(
            command, env=os.environ | self.env, capture_output=True, text=True, check=True
        ).stdout


def dgrad(**changes):
    fields = {"op": "conv_dgrad", "dtype": "bf16", "layout": "NHWC", "n": 8, "c": 64, "k": 64}
    return parse_problem(fields | {"input": [28, 28], "filter": [3, 3], "pad": [1, 1]} | changes)


def problems(count, seed=0, dtypes=("bf16",)):
    """Distinct dgrad problems, a quarter of them depthwise."""
    draw, found = random.Random(seed).choice, {}
    while len(found) < count:
        c, k, size = draw([16, 32, 64, 96, 256, 512]), draw([32, 64, 128, 512]), draw([1, 3, 3, 5])
        shape = {"n": draw([1, 2, 8, 32, 128]), "input": [draw([7, 14, 28, 56])] * 2, "dtype": draw(dtypes)}
        shape |= {"filter": [size] * 2, "pad": [size // 2] * 2, "stride": [draw([1, 1, 2])] * 2}
        found[dgrad(**shape, c=c, **draw([{"k": k}] * 3 + [{"k": c, "groups": c}]))] = None
    return list(found)
