"""Keeps the device's table of requests in step with the scheduler's plans."""

import numpy as np
import torch

from mlaserve.kernels import types as t
from mlaserve.kernels.types import Requests
from mlaserve.server.ipc.messages import MAX_LOGIT_BIAS
from mlaserve.server.ipc.wire import SAMPLE, Admit, ReplicaPlan, RowMask
from mlaserve.server.runner.transfer import upload

GREEDY_BELOW = 1e-5


class Table:
    def __init__(self, rows: int, pages: int, width: int, vocabulary: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(rows + 1, *shape, dtype=dtype, device=device)  # row -1 takes padding's writes

        self.device = device
        self.vocabulary = vocabulary
        self.host_pages = np.zeros((rows, pages), np.int32)
        self._filtered = np.zeros(rows, bool)  # by min-p, top-k or top-p
        self.requests = Requests(
            pages=zeros(pages),
            length=zeros(),
            pending=zeros(width),
            integers=zeros(t.INTEGERS),
            floats=zeros(t.FLOATS, dtype=torch.float32),
            token_stats=torch.empty(rows, vocabulary, dtype=torch.int32, device=device),
            biases=zeros(MAX_LOGIT_BIAS, dtype=torch.float32),
            allowed=zeros(-(-vocabulary // 32)),
        )

    def apply(self, plan: ReplicaPlan) -> None:
        table = self.requests
        if plan.pages:
            row, index, page = np.frombuffer(plan.pages, np.int32).reshape(-1, 3).T
            self.host_pages[row, index] = page
            places, pages = upload([row * self.host_pages.shape[1] + index, page], self.device)
            table.pages.view(-1)[places] = pages
        if plan.admits:
            settings = zip(*(self._admit(admit) for admit in plan.admits), strict=True)
            rows, integers, floats = upload([[admit.row for admit in plan.admits], *settings], self.device)
            table.integers[rows] = integers
            table.floats[rows] = floats.view(torch.float32)
        # A chunk that samples ends like a decode row whose pending token is the chunk's last.
        if ends := [(chunk.row, chunk.start + chunk.size - 1) for chunk in plan.chunks if chunk.following == SAMPLE]:
            rows, lengths = upload(list(zip(*ends, strict=True)), self.device)
            table.length[rows] = lengths
        if plan.masks:
            self.set_masks(plan.masks)

    def needs_all_logits(self, plan: ReplicaPlan) -> bool:
        """Once the plan has been applied."""
        rows = np.frombuffer(plan.decode, np.int32)
        ends = [chunk.row for chunk in plan.chunks if chunk.following == SAMPLE]
        return bool(plan.logprobs or self._filtered[rows].any() or self._filtered[ends].any())

    def set_masks(self, masks: list[RowMask]) -> None:
        table = self.requests
        everything = b"\xff" * 4 * table.allowed.shape[1]
        bits = np.frombuffer(b"".join(mask or everything for _, mask in masks), np.int32)
        flags = [mask is not None for _, mask in masks]
        rows, masked, allowed = upload([[row for row, _ in masks], flags, bits], self.device)
        table.integers[:, t.MASKED][rows] = masked
        table.allowed[rows] = allowed.view(len(rows), -1)

    def _admit(self, admit: Admit) -> tuple[np.ndarray, np.ndarray]:
        sampling = admit.sampling
        integers = np.zeros(t.INTEGERS, np.int32)
        floats = np.zeros(t.FLOATS, np.float32)
        integers[t.LIMIT] = admit.prompt_length + sampling.max_tokens - 1
        integers[t.MIN_LENGTH] = admit.prompt_length + sampling.min_tokens
        integers[t.STATE_SLOT] = admit.state_slot
        integers[t.TOP_K] = sampling.top_k if sampling.top_k < self.vocabulary else 0
        integers[[t.SEED_LOW, t.SEED_HIGH]] = np.array([admit.seed % 2**64], "<u8").view("<i4")
        if admit.history or sampling.logit_bias or (sampling.min_tokens and sampling.stop_token_ids):
            integers[t.HAS_STATS] = 1
            self._mark(admit)
        floats[t.TEMPERATURE] = min(sampling.temperature, 1e30) if sampling.temperature >= GREEDY_BELOW else 0
        floats[t.TOP_P] = sampling.top_p
        floats[t.MIN_P] = sampling.min_p
        floats[t.PRESENCE] = sampling.presence_penalty
        floats[t.FREQUENCY] = sampling.frequency_penalty
        floats[t.REPETITION] = min(max(sampling.repetition_penalty, 1e-30), 1e30)
        cut = integers[t.TOP_K] > 0 or floats[t.TOP_P] < 1 or floats[t.MIN_P] > 0
        self._filtered[admit.row] = cut and floats[t.TEMPERATURE] > 0
        return integers, floats.view(np.int32)

    def _mark(self, admit: Admit) -> None:
        history = np.frombuffer(admit.history, np.int32)
        bias = admit.sampling.logit_bias
        generated, counts = np.unique(history[admit.prompt_length :], return_counts=True)
        token_stats = np.zeros(self.vocabulary, np.int32)
        token_stats[history[: admit.prompt_length]] = t.IN_PROMPT
        token_stats[list(admit.sampling.stop_token_ids)] |= t.IS_STOP
        token_stats[list(bias)] |= np.arange(1, len(bias) + 1, dtype=np.int32) << t.BIAS_SHIFT
        token_stats[generated] |= np.minimum(counts, t.COUNT_MOST).astype(np.int32) << t.COUNT_SHIFT
        device_marks, biases = upload(
            [token_stats, np.array(list(bias.values()), np.float32).view(np.int32)], self.device
        )
        self.requests.token_stats[admit.row] = device_marks
        self.requests.biases[admit.row, : len(bias)] = biases.view(torch.float32)
