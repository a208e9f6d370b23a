"""Windowed and compressed attention, in a layer's order: `entries`, `selection`, `attention`, `output`."""
