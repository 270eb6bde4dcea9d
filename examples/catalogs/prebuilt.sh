#!/usr/bin/env bash
# Stands for your own build: it makes the code objects that prebuilt.toml names. Usage: prebuilt.sh gfx950|sm_90
set -euo pipefail
cd "$(dirname "$0")"
arch=$1
mkdir -p "objects/$arch"
for rows in 1 4; do
    if [[ $arch == sm_* ]]; then
        nvcc -cubin -arch="$arch" -DROWS=$rows pointwise.cu -o "objects/$arch/pointwise_r$rows.cubin"
    else
        "${CLANG:-clang-22}" -x hip -O3 --offload-arch="$arch" --cuda-device-only -nogpulib -nogpuinc \
            --no-gpu-bundle-output -DROWS=$rows pointwise.hip -o "objects/$arch/pointwise_r$rows.hsaco"
    fi
done
