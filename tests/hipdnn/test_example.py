import shutil
from dataclasses import replace
from pathlib import Path

from helpers.hipdnn_models import model_for
from kernelrank.backends.compiled.lookup import read_catalog
from kernelrank.hipdnn.shipping import ship

EXAMPLE = Path(__file__).parents[2] / "examples/hipdnn/descriptors"


def test_a_model_of_the_cpu_catalog_ships_into_the_example_tree(tmp_path):
    """If this fails after a change to the catalog, run examples/hipdnn/describe.py again."""
    root = shutil.copytree(EXAMPLE, tmp_path / "tree")
    model = model_for(root, features=["kernel.tile_m * c"], thresholds=[[64, 512]])
    shipment = ship.prepare(replace(model, catalog=read_catalog("conv_dgrad", "cpu")), root)
    assert not shipment.pruned and not shipment.check.faults
