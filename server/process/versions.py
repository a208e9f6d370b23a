"""The releases of torch and Triton whose private parts the GPU path is known to fit.

They are checked here and have no upper bound in pyproject.toml, where one would make pip replace a ROCm build.
"""

import re

from mlaserve.models.errors import ConfigError

# The first and the last minor release.
_SUPPORTED = {
    "torch": ((2, 10), (2, 15)),  # ProcessGroup._wait_for_pending_works
    "Triton": ((3, 6), (3, 9)),  # compiling ahead of a launch, the offline driver, the cache's key, Gluon
}


def check_gpu_libraries(torch_version: str, triton_version: str) -> None:
    for name, found in (("torch", torch_version), ("Triton", triton_version)):
        first, last = _SUPPORTED[name]
        release = tuple(map(int, re.findall(r"\d+", found)[:2]))
        if not first <= release <= last:
            supported = "{}.{} to {}.{}".format(*first, *last)
            raise ConfigError(f"the GPU kernels need {name} {supported}, and this environment has {found}")
