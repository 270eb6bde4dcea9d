# `dvc repro` runs the pipeline with the values in params.yaml. Each key of a section there is a flag.
vars:
  - out: build/pipeline
  # So that .venv/bin/dvc works without activating the environment.
  - path: PATH=".venv/bin:$PATH"

stages:
  corpus:
    cmd: env ${path} kernelrank corpus --catalog ${catalog} ${corpus} --out ${out}/shapes.jsonl
    outs:
      - ${out}/shapes.jsonl

  collect:
    cmd: >-
      env ${path} kernelrank collect --catalog ${catalog} ${collect} --shapes ${out}/shapes.jsonl
      --store ${out}/store --json > ${out}/collect.json
    deps:
      - ${out}/shapes.jsonl
      - src/kernelrank/backends/compiled/kernels
    outs:
      # Kept between runs, so that collect times only what is new.
      - ${out}/store/datasets:
          persist: true
    metrics:
      - ${out}/collect.json:
          cache: false

  train:
    cmd: env ${path} kernelrank train --revision latest ${train} --store ${out}/store --out ${out}/model.krm
    deps:
      - ${out}/store/datasets
      - features
      - training
    outs:
      - ${out}/model.krm

  evaluate:
    cmd: >-
      env ${path} kernelrank report ${out}/model.krm --store ${out}/store --out ${out}/report.html
      --metrics ${out}/metrics.json
    deps:
      - ${out}/model.krm
      - ${out}/store/datasets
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
      - examples/hipdnn/describe.py
    outs:
      - ${out}/descriptors
      - ${out}/ship.txt:
          cache: false
