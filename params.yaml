# The defaults run on any machine in a few minutes. For an MI355X: device hip, arch gfx950, and a few thousand
# shapes of up to 1GiB.
catalog: gemm
# Files of your own shapes, with spaces between them. An operation of your own needs at least one.
shapes: ""
corpus:
  arch: cpu
  count: 1000
  memory: 512KiB
  seed: 0
collect:
  device: cpu
train:
  recipe: default
  holdout: 0.2
  seed: 0
