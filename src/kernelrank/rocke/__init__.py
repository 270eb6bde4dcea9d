"""rocKE's candidates as a catalog, and a ranker for its `CandidateRegistry.select`."""

from kernelrank.rocke.catalogs import conv_catalog, registry_catalog
from kernelrank.rocke.ranker import Ranker
from kernelrank.rocke.requests import problem_of

__all__ = ["Ranker", "conv_catalog", "problem_of", "registry_catalog"]
