#!/usr/bin/env bash
# Build the native scorer in a scratch folder and test each of its paths on this CPU, without installing
# kernelrank. Needs a C compiler, and numpy, pytest and hypothesis for $PYTHON. $CFLAGS can add a sanitizer.
# With SIMDE=1, the avx512 path runs on a CPU that has only AVX2, through SIMDe (Debian: libsimde-dev).
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -rL src/kernelrank "$scratch"
native=$scratch/kernelrank/models/native
rm -f "$native"/*.so
if [ -n "${SIMDE:-}" ]; then
    sed -i -E 's/<immintrin.h>/"avx512_by_simde.h"/; s/avx512(f|bw|dq|vl)([",])/avx2\2/g' "$native"/*.[ch]
    cp tests/models/avx512_by_simde.h "$native"
    CFLAGS="-mavx2 -Werror=implicit-function-declaration ${CFLAGS:-}"
    set -- -k "avx512 and not emulated" "$@"
fi
include=$("$python" -c 'import sysconfig; print(sysconfig.get_paths()["include"])')
# shellcheck disable=SC2086
"${CC:-cc}" -shared -fPIC -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -Wno-psabi ${CFLAGS:-} \
    -I"$include" "$native"/*.c -lm -o "$native/extension.so"
export PYTHONPATH=$scratch${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'from kernelrank.models.native.extension import PATHS; print("paths:", *PATHS)'
"$python" -m pytest -q -p no:cacheprovider tests/models/test_paths.py "$@"
