"""What the kernels over peer memory need of the generated code, under whichever Triton is installed.

A cached poll would spin on an old line, and a cached store would stay in the sender's L2 (ROCm/aiter#4786).
"""

import re

import pytest

# By kernel: the fewest stores into inboxes and the polling loops that its source has, for eight ranks.
KERNELS = {"_exchange": (16, 2), "_all_reduce_norm": (16, 2), "_dispatch": (26, 2), "_combine": (4, 2)}
_ACCESS = re.compile(r"(?:buffer|global|flat)_(load|store)_(\w+)")


@pytest.fixture(scope="module", params=["gfx942", "gfx950"])
def code(request, findings):
    return {
        name: [line.split(";")[0].strip() for line in text.splitlines()]
        for name, text in findings("peer_code.py", request.param).items()
    }


def accesses(lines, action):
    """(index, unit, whether it is at system scope)."""
    found = ((index, _ACCESS.match(line), line) for index, line in enumerate(lines))
    return [(index, match[2], " sc0 sc1" in line) for index, match, line in found if match and match[1] == action]


def basic_blocks(lines):
    """The lines of each, and the blocks that can follow each. A block goes by its first line."""
    starts = [0]
    for index, line in enumerate(lines):
        if line.startswith(".LBB") or lines[index - 1].startswith(("s_branch", "s_cbranch", "s_endpgm")):
            starts.append(index)
    starts = sorted(set(starts))
    labels = {line.rstrip(":"): index for index, line in enumerate(lines) if line.startswith(".LBB")}
    blocks = {start: range(start, end) for start, end in zip(starts, [*starts[1:], len(lines)], strict=True)}
    successors = {}
    for start, block in blocks.items():
        last = lines[block[-1]]
        successors[start] = [labels[last.split()[-1]]] if last.startswith(("s_branch", "s_cbranch")) else []
        if not last.startswith(("s_branch", "s_endpgm")) and block.stop in blocks:
            successors[start].append(block.stop)
    return blocks, successors


def polling_loops(lines):
    """For each basic block with a load at system scope: whether it can run again without passing a store."""
    blocks, successors = basic_blocks(lines)
    stores = {index for index, *_ in accesses(lines, "store")}
    polls = {index for index, _, system in accesses(lines, "load") if system}
    loops = {}
    for start in (start for start, block in blocks.items() if polls & set(block)):
        seen, ahead = set(), list(successors[start])
        while ahead:
            if (block := ahead.pop()) not in seen and not stores & set(blocks[block]):
                seen.add(block)
                ahead += successors[block]
        loops[blocks[start]] = start in seen
    return loops


@pytest.mark.parametrize("kernel", KERNELS)
def test_polls_pass_the_caches_and_stay_in_their_loops(code, kernel):
    lines = code[kernel]
    loops = polling_loops(lines)
    assert len(loops) >= KERNELS[kernel][1] and all(loops.values())
    for loop in loops:
        body = lines[loop.start : loop.stop]
        assert all(system for *_, system in accesses(body, "load"))
        last_load = accesses(body, "load")[-1][0]
        assert any(re.match(r"s_waitcnt.*vmcnt\(0\)", line) for line in body[last_load:]), "the verdict waits for all"


@pytest.mark.parametrize("kernel", KERNELS)
def test_stores_are_written_through(code, kernel):
    assert sum(system for *_, system in accesses(code[kernel], "store")) >= KERNELS[kernel][0] + 1  # and the alarm


@pytest.mark.parametrize("kernel", ["_exchange", "_all_reduce_norm"])
def test_a_packet_moves_whole_and_no_send_waits_for_the_one_before(code, kernel):
    lines = code[kernel]
    *sends, _alarm = [(index, unit) for index, unit, system in accesses(lines, "store") if system]
    polls = [unit for _, unit, system in accesses(lines, "load") if system]
    assert {unit for _, unit in sends} | set(polls) <= {"dwordx2", "dwordx4"}
    waiting = [index for index, _ in sends if "vmcnt(0)" in lines[index + 1]]
    assert len(waiting) <= 2, "a wait after each store would put the links' round trips in a row"


def test_nvidias_polls_are_volatile_and_its_stores_written_through(findings):
    for kernel, text in findings("peer_code.py", "sm90").items():
        unit = "b64" if kernel in ("_exchange", "_all_reduce_norm") else "b32"
        assert len(re.findall(rf"ld\.volatile\.global(\.v\d)?\.{unit}", text)) >= KERNELS[kernel][1]
        assert len(re.findall(rf"st\.global\.wt(\.v\d)?\.{unit}", text)) >= 4
