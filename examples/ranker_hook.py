"""A model, or an endpoint, as the ranker of rocKE's dispatcher. It needs rocKE, with its library on the path.

python examples/ranker_hook.py conv_dgrad.krm
python examples/ranker_hook.py http://127.0.0.1:8321
"""

import sys

from dispatch.grouped_convolution import CONV_DGRAD_REGISTRY, ConvGroupedRequest

from kernelrank.rocke import Ranker

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    ranker = Ranker(sys.argv[1], timeout_s=5)
    request = ConvGroupedRequest(
        N=32,
        C=64,
        K=128,
        Hi=56,
        Wi=56,
        Y=3,
        X=3,
        pad_h=1,
        pad_w=1,
        dtype="bf16",
        direction="dgrad",
        arch="gfx950",
    )
    print(CONV_DGRAD_REGISTRY.select(request, ranker=ranker).name)
