"""The model, its file, its policy and its scorer."""

from os import PathLike
from pathlib import Path

from kernelrank.models import file
from kernelrank.models.alias import Alias, is_alias
from kernelrank.models.model import Model

__all__ = ["load"]


def load(path: str | PathLike[str]) -> Model:
    """Open a model file, the model in a folder of hipDNN descriptors, or MLflow's `models:/NAME@promoted`."""
    if is_alias(path):
        return file.read(Alias(path).open())
    if not Path(path).is_dir():
        return file.read(path)
    # Imported here because it needs flatbuffers, which a model file does not.
    from kernelrank.hipdnn.rankers.shipped import load_shipped

    return load_shipped(Path(path))
