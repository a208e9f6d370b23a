"""A rank's side of expert balancing: it moves experts before a step, and reads their load after one.

All of that is queued on the step's stream, and the host waits for none of it. Weights and tables change in place, so
the graphs stay valid. An expert travels as it is held, whatever its format, through two buffers of one expert each.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor

from mlaserve.models.errors import ConfigError
from mlaserve.models.layers.moe import Moe
from mlaserve.models.layout import Move
from mlaserve.models.model import Model
from mlaserve.server.process.child import EngineDied
from mlaserve.server.runner.transfer import download, upload

_WORD_BYTES = 8


class ExpertMover:
    """Create it before the KV cache takes what memory is left. Call each method on every rank, but for `checked`."""

    def __init__(self, model: Model) -> None:
        parts = (layer.feed_forward for layer in model.layers + model.draft_layers)
        self._parts = [part for part in parts if isinstance(part, Moe)]
        self.slots = [part.slots for part in self._parts if part.slots]
        if not self.slots:
            raise ConfigError("--enable-eplb balances experts, and this model has none")
        self._mesh = model.mesh
        self._device = model.device
        self._loads = [slots.on_device.load for slots in self.slots]
        # A message is a checksum, and then one expert's share of each tensor, from a whole word on.
        words = 1 + max(sum(map(_words, self._stacks(layer))) for layer in range(len(self.slots)))
        self._outgoing, self._incoming = torch.zeros(2, words, dtype=torch.int64, device=model.device)
        self._damaged = self._incoming.new_zeros(1)  # experts that failed their checksums

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(slots.placement.experts for slots in self.slots)

    def move(self, moves: Sequence[Move]) -> None:
        for move in moves:
            self._transfer(move)
            self.slots[move.layer].placement.apply(move)
        for layer in {move.layer for move in moves}:
            slots = self.slots[layer]
            (table,) = upload([slots.placement.table()], self._device)
            slots.on_device.table.copy_(table)

    def read(self) -> Tensor:
        """For `checked`, once the step is done. The count starts afresh."""
        world = self._mesh.world
        reading = world.all_reduce(torch.cat([self._damaged, torch.cat(self._loads).long()]))
        if not self._mesh.layout.all_to_all:  # every rank has routed every token
            reading[1:] //= world.size
        self.forget_load()
        return download(reading)

    def checked(self, reading: Tensor) -> bytes:
        """`Result.expert_load`. Raises if any rank has a damaged expert, so that no token of that step is sent."""
        if damaged := int(reading[0]):
            raise EngineDied(
                f"{damaged} expert(s) arrived damaged after a move between ranks. Check the links between the devices, "
                "or serve without --enable-eplb"
            )
        return reading[1:].numpy().tobytes()

    def forget_load(self) -> None:
        torch._foreach_zero_(self._loads)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For made-up steps."""
        before = [load.clone() for load in self._loads]
        yield
        torch._foreach_copy_(self._loads, before)

    @contextmanager
    def displaced(self) -> Iterator[None]:
        """Inside, the first expert of every rank and layer has moved to another rank. So checks cover the moves."""
        moves = []
        for layer, slots in enumerate(self.slots if self._mesh.world.handle is not None else ()):
            firsts = [own.start for own in slots.placement.shares if own]
            moves += [Move(layer, one, other, swap=True) for one, other in pairwise(firsts)]
        with torch.inference_mode():
            self.move(moves)
        yield
        with torch.inference_mode():
            self.move(moves[::-1])

    def _stacks(self, layer: int) -> list[Tensor]:
        """Every tensor that has an entry for each of this rank's slots. A fallback may replace them at the start."""
        held = self._parts[layer].held
        fields = (field for weight in (held.gate_up, held.down) for field in vars(weight).values())
        return [held.live, *(field for field in fields if isinstance(field, Tensor))]

    def _transfer(self, move: Move) -> None:
        """The two slots are on different ranks. The others take part with empty messages."""
        world = self._mesh.world
        placement = self.slots[move.layer].placement
        own = placement.shares[world.index]
        stacks = self._stacks(move.layer)
        words = 1 + sum(map(_words, stacks))
        outgoing = self._outgoing[:words]
        incoming = self._incoming[:words]
        sent = [0] * world.size
        received = [0] * world.size

        def checksum(message: Tensor, source: int) -> Tensor:
            """With the expert's name, so that neither zeros nor an earlier message pass."""
            return message[1:].sum() + ((1 + move.layer << 32) + int(placement.held[source]))

        for source, target in move.transfers:
            if source in own:
                for stack, packed in zip(stacks, _unpacked(outgoing, stacks), strict=True):
                    packed.copy_(_as_integers(stack)[source - own.start])
                outgoing[0] = checksum(outgoing, source)
                sent[placement.owner[target]] = words
            if target in own:
                received[placement.owner[source]] = words
        world.send_sections(outgoing[: sum(sent)], sent, incoming[: sum(received)], received)
        for source, target in move.transfers:
            if target in own:
                self._damaged += incoming[0] != checksum(incoming, source)
                for stack, packed in zip(stacks, _unpacked(incoming, stacks), strict=True):
                    _as_integers(stack)[target - own.start].copy_(packed)


def _words(stack: Tensor) -> int:
    """Of one slot."""
    return -(-stack.shape[1:].numel() * stack.element_size() // _WORD_BYTES)


def _as_integers(stack: Tensor) -> Tensor:
    """With the same strides. Not every device can copy FP8."""
    return stack.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[stack.element_size()])


def _unpacked(message: Tensor, stacks: list[Tensor]) -> Iterator[Tensor]:
    """Views of `message`, each like one slot of a stack."""
    for stack, words in zip(stacks, message[1:].split([_words(stack) for stack in stacks]), strict=True):
        shape = stack.shape[1:]
        yield words.view(_as_integers(stack).dtype)[: shape.numel()].view(shape)
