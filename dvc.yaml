# `dvc repro` runs the pipeline with the values in params.yaml. Each key of a section there is a flag.
vars:
  - out: build/pipeline
  # So that .venv/bin/dvc works without activating the environment.
  - path: PATH=".venv/bin:$PATH"

# A list of files cannot say what the first two stages read: a catalog's sources and headers, the compiler and the
# device. So they always run, and write the same files when nothing changed, which spares the later stages.
stages:
  corpus:
    cmd: env ${path} kernelrank corpus ${shapes} --catalog ${catalog} ${corpus} --out ${out}/shapes.jsonl
    always_changed: true
    outs:
      - ${out}/shapes.jsonl

  collect:
    cmd:
      - >-
        env ${path} kernelrank collect --catalog ${catalog} ${collect} --shapes ${out}/shapes.jsonl
        --store ${out}/store --json > ${out}/collect.json
      - env ${path} kernelrank export --revision latest --store ${out}/store --out ${out}/timings.parquet
    always_changed: true
    deps:
      - ${out}/shapes.jsonl
    outs:
      # Kept between runs, so that collect times only what is new.
      - ${out}/store/datasets:
          persist: true
      # The later stages depend on this, because the store also records each run that timed nothing.
      - ${out}/timings.parquet
    metrics:
      - ${out}/collect.json:
          cache: false

  train:
    cmd: env ${path} kernelrank train --revision latest ${train} --store ${out}/store --out ${out}/model.krm
    deps:
      - ${out}/timings.parquet
      - features
      - models
      - training
      - src/kernelrank/cli
      - src/kernelrank/core
      - src/kernelrank/hipdnn
      - src/kernelrank/ops
    outs:
      - ${out}/model.krm

  evaluate:
    cmd: >-
      env ${path} kernelrank report ${out}/model.krm --store ${out}/store --out ${out}/report.html
      --metrics ${out}/metrics.json
    deps:
      - ${out}/model.krm
      - ${out}/timings.parquet
      - features
      - models
      - training
      - src/kernelrank/cli
      - src/kernelrank/core
      - src/kernelrank/hipdnn
      - src/kernelrank/ops
    outs:
      - ${out}/report.html
    metrics:
      - ${out}/metrics.json:
          cache: false

  ship:
    cmd:
      - env ${path} python examples/hipdnn/describe.py ${out}/model.krm ${out}/descriptors
      - >-
        env ${path} kernelrank ship ${out}/model.krm --descriptors ${out}/descriptors --store ${out}/store
        > ${out}/ship.txt
    deps:
      - ${out}/model.krm
      - ${out}/timings.parquet
      - examples/hipdnn/describe.py
      - features
      - models
      - training
      - src/kernelrank/cli
      - src/kernelrank/core
      - src/kernelrank/hipdnn
      - src/kernelrank/ops
    outs:
      - ${out}/descriptors
      - ${out}/ship.txt:
          cache: false
