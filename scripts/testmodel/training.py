"""The optimisation, on a wall-clock budget."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from mlaserve.server.testmodel.problems import PEOPLE
from testmodel.data import Batches
from testmodel.network import Trainee

# (the share of the budget at which a stage ends, people in a story). Look-ups are found fastest among few facts.
STAGES = ((0.15, range(3, 7)), (0.3, range(6, 15)), (1.0, range(PEOPLE.start - 2, PEOPLE.stop + 1)))
LOSS_WEIGHTS = (1.0, 0.3, 0.3)  # next token, draft, hint
WEIGHT_DECAY = 0.05
BALANCE_RATE = 0.002
WARM_UP_STEPS = 20
SEED = 1
MUON_RATE = 0.006
ADAM_RATE = 0.0015
UNROUTED_GAIN = 0.03  # scales the rate of the dense MLP and the shared experts, so that the routed ones learn the facts


class Muon:
    """Momentum, orthogonalised. Unlike torch's, it takes all matrices of a shape at once, and float32 on a CPU."""

    def __init__(self, matrices: list[Tensor]) -> None:
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        self.groups = [[matrix for matrix in matrices if matrix.shape == shape] for shape in shapes]
        self.momenta = [group[0].new_zeros(len(group), *group[0].shape) for group in self.groups]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            update = gradient.lerp(momentum.lerp_(gradient, 0.1), 0.9)
            rows, columns = update.shape[-2:]
            x = update.mT if rows > columns else update
            x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-12)
            for _ in range(5):  # a quintic Newton-Schulz iteration takes every singular value to about 1
                gram = x @ x.mT
                x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
            update = (x.mT if rows > columns else x) * (rate * max(1, rows / columns) ** 0.5)
            for matrix, change in zip(group, update, strict=True):
                matrix.mul_(1 - rate * WEIGHT_DECAY).sub_(change)


def _timed_batches(seconds: float, batch_tokens: int, workers: int) -> Iterator[tuple[float, Tensor]]:
    """Batches, each with the share of the budget that is spent. The clock starts after the first step."""
    started = None
    for end, people in STAGES:
        batches = Batches(f"{SEED} {end}", people, batch_tokens)
        forking = "fork" if workers else None
        for batch in DataLoader(batches, batch_size=None, num_workers=workers, multiprocessing_context=forking):
            spent = 0.0 if started is None else (time.perf_counter() - started) / seconds
            if spent >= end:
                break
            yield spent, batch
            started = started or time.perf_counter()


def train(model: Trainee, device: str, seconds: float, batch_tokens: int, workers: int) -> dict[str, float]:
    """Returns the settings, and how much work fitted into the budget."""
    model.to(device).train()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length
    torch.backends.cuda.matmul.allow_tf32 = True
    named = dict(model.named_parameters())
    attention: list[Tensor] = [named.pop(n) for n in list(named) if "self_attn" in n and named[n].ndim == 2]
    muon = Muon(attention)
    groups = []
    for parts, gain in ((("embed",), 5.0), (("shared_experts", "layers.0.mlp"), UNROUTED_GAIN), (("",), 1.0)):
        names = [name for name in named if any(part in name for part in parts)]
        groups.append({"params": [named.pop(name) for name in names], "gain": gain})
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=WEIGHT_DECAY, fused=True)
    loss_weights = torch.tensor(LOSS_WEIGHTS, device=device)
    steps = 0
    tokens = 0
    for spent, batch in _timed_batches(seconds, batch_tokens, workers):
        steps = steps + 1
        tokens = tokens + batch[0].numel()
        schedule = min(steps / WARM_UP_STEPS, 1.0, (1 - spent) / 0.6)
        model.balance_rate = BALANCE_RATE * schedule
        for group in adam.param_groups:
            group["lr"] = ADAM_RATE * group["gain"] * schedule
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            losses = model(batch.to(device, non_blocking=True))
        (losses * loss_weights).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        muon.step(MUON_RATE * schedule)
        adam.step()
        model.zero_grad()
        if steps % 250 == 0:
            main, draft, hint = losses.tolist()
            print(f"{spent:4.0%}, step {steps}: loss {main:.4f}, draft {draft:.4f}, hint {hint:.4f}", flush=True)
    torch.backends.cuda.matmul.allow_tf32 = False
    settings = {"seed": SEED, "muon_rate": MUON_RATE, "adam_rate": ADAM_RATE, "unrouted_gain": UNROUTED_GAIN}
    return settings | {"steps": steps, "tokens": tokens, "seconds": seconds}
