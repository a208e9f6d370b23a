"""What every process of the engine does alike: start, log, report to its parent, and check its versions."""
