"""The parts of the reply parser, from the scanner up to whole calls."""
