class Fault(Exception):
    """The emulated code did something wrong."""


class StrayAccess(Fault):
    """An address lies outside the launch's tensors, or the program's LDS, or the lane's scratch."""


class Race(Fault):
    """Two waves use the same byte of LDS, one of them to write, with no barrier in between."""


class Unsupported(Exception):
    """The code may be right, but the emulator lacks an instruction, an operand or a modifier."""
