"""What a graph is, on a CPU: a step bound to the tensors that it was given at capture."""

from mlaserve.server.runner.graphs import input_buffer
from mlaserve.server.runner.warmup import capture_graphs


class EagerGraphs:
    def __init__(self, runner, stale):
        self.inputs, self.steps, self.stale = input_buffer(runner.model, runner.limits), {}, stale

    def capture(self, shape, inputs, step):
        if self.stale and (bound := getattr(inputs, self.stale)) is not None:  # to a copy that nobody updates
            inputs = inputs._replace(**{self.stale: bound.clone()})
        self.steps[shape] = step, inputs

    def replay(self, shape):
        step, inputs = self.steps[shape]
        return step(inputs)

    def replay_forward(self, shape):
        step, inputs = self.steps[shape]
        self.forward_pass = step.forward(inputs)

    def replay_finish(self, shape):
        step, _ = self.steps[shape]
        return step.finish(self.forward_pass)


def capture_eager_graphs(runner, stale=None):
    runner.graphs = EagerGraphs(runner, stale)
    capture_graphs(runner, int)
