"""The parts of a decoder layer. Each returns a partial sum over its tensor-parallel group."""
