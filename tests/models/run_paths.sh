#!/usr/bin/env bash
# Build the native scorer in a scratch folder and test each of its paths on this CPU, without installing
# kernelrank. Needs a C compiler, and numpy, pytest and hypothesis for $PYTHON. $CFLAGS can add a sanitizer.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -rL src/kernelrank "$scratch"
native=$scratch/kernelrank/models/native
rm -f "$native"/*.so
include=$("$python" -c 'import sysconfig; print(sysconfig.get_paths()["include"])')
# shellcheck disable=SC2086
"${CC:-cc}" -shared -fPIC -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math -Wno-psabi ${CFLAGS:-} \
    -I"$include" "$native"/*.c -lm -o "$native/extension.so"
export PYTHONPATH=$scratch${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'from kernelrank.models.native.extension import PATHS; print("paths:", *PATHS)'
"$python" -m pytest -q -p no:cacheprovider tests/models/test_paths.py "$@"
