"""The case that tells whether a second stream pays: the shared expert beside the router and the routed experts."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from mlaserve.kernels.cases import Case, Cases

if TYPE_CHECKING:
    from mlaserve.server.tuning.search import KernelCall


class LayerCases(Cases):
    def shared_expert(
        self, gate_up: "KernelCall", down: "KernelCall", route: "KernelCall", experts: "KernelCall"
    ) -> Case:
        """In the order of `Moe.__call__`, without its collectives. The result is the routed experts'."""
        first, second, router, routed = (job.build(self) for job in (gate_up, down, route, experts))

        def shared() -> Tensor:
            first.run()
            return second.run()

        def run() -> Tensor:
            join = self.ops.on_side_stream(shared, first.operands["x"])
            router.run()
            out = routed.run()
            join()
            return out

        return replace(routed, run=run, plan=first.plan)
