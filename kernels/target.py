"""The chip that kernels are built for."""

from typing import Literal, NamedTuple

import torch


class Target(NamedTuple):
    arch: str  # "sm90", "gfx942", ...
    processors: int  # SMs or compute units
    shared_bytes: int  # the most shared memory (LDS) that one program can have

    @property
    def amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn

    @property
    def native_mxfp4(self) -> bool:
        return self.arch == "gfx950"

    @property
    def dies(self) -> int:
        """Consecutive programs rotate over this many dies (XCDs), each with an L2 cache of its own."""
        return 8 if self.arch in ("gfx942", "gfx950") else 1

    @property
    def second_stream(self) -> Literal["always", "tuned", "never"]:
        """When the shared expert gets a stream of its own.

        On gfx942 side streams have hung RCCL and crashed graph captures (vllm-project/vllm#56630 and #57288).
        """
        if not self.amd:
            return "always"
        return "tuned" if self.arch == "gfx950" else "never"

    @property
    def supports_pdl(self) -> bool:
        """Whether a kernel can be set up while its predecessor runs (programmatic dependent launch)."""
        return not self.amd and int(self.arch.removeprefix("sm")) >= 90


TARGETS = {
    "sm90": Target("sm90", 132, 227 * 1024),
    "gfx942": Target("gfx942", 304, 64 * 1024),
    "gfx950": Target("gfx950", 256, 160 * 1024),
}


def detect_target(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # the name carries feature flags, as in "gfx942:sramecc+:xnack-"
        arch = properties.gcnArchName.split(":")[0]
        shared = 64 * 1024
    else:
        arch = f"sm{properties.major}{properties.minor}"
        shared = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Target(arch, properties.multi_processor_count, TARGETS[arch].shared_bytes if arch in TARGETS else shared)
