"""The model, its file, its policy and its scorer."""

from os import PathLike
from pathlib import Path

from kernelrank.models import file
from kernelrank.models.model import Model

__all__ = ["load"]


def load(path: str | PathLike[str]) -> Model:
    """Open a model file, or the model that was shipped into a folder of hipDNN descriptors."""
    if not Path(path).is_dir():
        return file.read(path)
    # Imported here because it needs flatbuffers, which a model file does not.
    from kernelrank.hipdnn.rankers.shipped import load_shipped

    return load_shipped(Path(path))
