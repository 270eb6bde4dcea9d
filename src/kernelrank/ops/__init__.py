"""The operations: the built-in ones, and those that users declare.

Convolutions and GEMMs have a parser and a sampler of their own, in `conv` and `gemm`. Any other operation is only
a declaration, like those in `language_models`. `lookup` gives the rest of the package whichever it needs.
"""

EXAMPLE_OP = "conv_dgrad"  # what the demo ranks, and the commands' examples name
