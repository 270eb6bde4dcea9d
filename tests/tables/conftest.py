import json
from functools import cache

import pyarrow as pa
import pytest

from helpers.hipdnn_models import ensemble
from kernelrank.api.importing import import_files
from kernelrank.cli.main import build_parser
from kernelrank.core.records.catalog import Catalog
from kernelrank.core.records.device import DeviceInfo
from kernelrank.core.records.revision import Conditions, Revision
from kernelrank.core.store.store import Store
from kernelrank.formats.timings.export import write_export
from kernelrank.formats.timings.record import Options
from kernelrank.models.model import Model
from kernelrank.ops.parse import parse_problem
from kernelrank.training.data.loading import load_dataset

MI355X = DeviceInfo("AMD Instinct MI355X", "gfx950", 256)
parser = cache(build_parser)


class Site:
    """A store, a model and the command, in this process. The model has no opinion: the tests give the times."""

    def __init__(self, folder, capsys):
        self.folder, self.capsys, self.out = folder, capsys, folder / "out"
        self.store, self.model = Store(folder / "store"), folder / "model.krm"

    def record(self, instances, problems, outcome, device=MI355X, **catalog):
        """`outcome(problem, instance)` gives a time, a status, both, or None for no row."""
        rows = []
        for problem in problems:
            for instance in instances:
                if (found := outcome(problem, instance)) is not None:
                    status, time = (
                        found
                        if type(found) is tuple
                        else (found, None)
                        if type(found) is str
                        else ("ok", found)
                    )
                    key = parse_problem(problem).key
                    rows.append(
                        {"problem": key, "instance": instance.label, "status": status, "time_us": time}
                    )
        revision = Revision(Catalog("c", problems[0]["op"], tuple(instances), **catalog), Conditions(device))
        self.store.append(revision.id, pa.Table.from_pylist(rows))
        self.store.add(revision)
        self.adopt()

    def imported(self, path):
        import_files(self.store, [path], Options())
        self.adopt()

    def through_an_export(self):
        """Go on with a new store, which has only what an export of this one holds."""
        revision, path = self.store.revision("latest"), self.folder / "export.csv"
        write_export(path, revision, self.store.read(revision.id))
        self.store = Store(self.folder / "second")
        self.imported(path)

    def adopt(self):
        data = load_dataset(self.store, ["latest"], winners=True).everything
        trees = ensemble([(0, 0, 0.0, 0.0)])
        Model(data.catalog, {"one": 1}, trees, data.revisions, data.devices, "log", **data.provenance()).save(
            self.model
        )

    def run(self, *args):
        parsed = parser().parse_args(["ship", *map(str, args), "--store", str(self.store.root)])
        self.capsys.readouterr()
        parsed.handler(parsed)
        return self.capsys.readouterr().out

    def ship(self, target, *args, out=None):
        return json.loads(self.run(self.model, "--to", target, "--out", out or self.out, "--json", *args))

    def workload(self, *problems):
        path = self.folder / "workload.jsonl"
        path.write_text("".join(json.dumps(problem) + "\n" for problem in problems))
        return "--shapes", path


@pytest.fixture
def site(tmp_path, capsys):
    return Site(tmp_path, capsys)
