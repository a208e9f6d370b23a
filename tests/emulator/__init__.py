"""Executes gfx942 and gfx950 machine code on a CPU. docs/emulation.md says what that proves.

A launch goes down this list:

    driver        takes the place of Triton's HIP driver
    code_object   reads the ELF file, and has `llvm` disassemble it
    dispatch      lays out the arguments, and starts the programs in batches
    scheduler     runs a batch: every instruction passes through it
    isa/          turns an instruction's text into a function of the `waves`, once
    memory        checks bounds: every access passes through it

`observers` see each instruction, access and barrier. One of them, `races`, finds missing barriers.
"""
