"""Running a launch's operations on the meta device, only to see what they ask for."""

from typing import Any

from mlaserve.kernels.gpu.runtime import Runtime


class DryRuntime(Runtime):
    """Looks up tiles as ever, and neither compiles nor launches."""

    def launch(self, *arguments: Any, **constants: Any) -> None:
        pass
