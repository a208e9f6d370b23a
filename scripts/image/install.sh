#!/usr/bin/env bash
# Installs the package in the folder above beside the torch and Triton that are already there, or fails.
# Usage: install.sh rocm|cuda|cpu, which is the build of torch to expect.
set -euo pipefail
expected=${1:?name the build of torch: rocm, cuda or cpu}
source=$(dirname "$(dirname "$(realpath "$0")")")

check_base() {
    python3 -P - "$expected" <<'PYTHON'
import os, shutil, sys, sysconfig

import torch, triton

found = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
if found != sys.argv[1]:
    sys.exit(f"expected a {sys.argv[1]} build of torch, but {torch.__version__} is a {found} build")
if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    sys.exit(f"the kernels need Triton 3.6 or newer, and the base has {triton.__version__}")
compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
if not compiler or not os.path.exists(os.path.join(sysconfig.get_config_var("INCLUDEPY"), "Python.h")):
    sys.exit("Triton builds its launchers at run time, so the base needs a C compiler and Python's headers")
PYTHON
}

list_pins() {
    python3 -m pip list --format=freeze | grep -iE '^(torch|[a-z_-]*triton)[a-z_-]*=='
}

case $expected in # the transfer engine of a prefill/decode split
rocm) extra='[mooncake]' ;;
cuda) extra='[nixl]' ;;
*) extra= ;;
esac

check_base
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
list_pins >"$pins"
# With these constraints, a conflict is an error. Without them, pip would resolve it by installing a CUDA build.
python3 -m pip install --quiet --no-cache-dir --constraint "$pins" "$source$extra"
if ! list_pins | diff "$pins" -; then
    echo "the install changed the base's torch or Triton" >&2
    exit 1
fi
rm -rf "$source/build" "$source/mlaserve.egg-info"
mlaserve --version
if [ "$expected" = rocm ]; then
    python3 -P -c 'import mooncake.engine' # fails if the system lacks one of its libraries
fi
