"""Checkpoints that several folders of tests share. Each is written once a process; change none of them."""

import functools
import tempfile
from pathlib import Path

import quantize
import torch
import transformers

from support.checkpoints import edit_config, errors_against, write_checkpoint
from support.drafts import write_drafting_checkpoint

_ROOT = tempfile.TemporaryDirectory(prefix="stock-")


def _folder():
    return Path(tempfile.mkdtemp(dir=_ROOT.name))


@functools.cache
def drafting(name, **changes):
    """(folder, `Drafting`)."""
    return (folder := _folder()), write_drafting_checkpoint(folder, name, **changes)


@functools.cache
def stock(name, recipe=None, draft=False, **changes):
    """(folder, transformers' model). Under a recipe, transformers gets weights that the quantizing script decoded."""
    if recipe is None and draft:
        folder, parts = drafting(name, **changes)
        return folder, parts.model
    if recipe is None:
        return (folder := _folder()), write_checkpoint(folder, name, **changes)
    source, original = stock(name, draft=draft, **changes)
    quantize.quantize_checkpoint(source, folder := _folder(), recipe, twin := _folder())
    edit_config(twin, model_type=original.config.model_type)
    model = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32, experts_implementation="eager")
    return folder, model.eval()


def assert_matches(model, replies):
    errors = errors_against(model, replies)
    assert errors.mean() < 1e-4 and errors.max() < 1e-3, f"mean error {errors.mean():.2g}, largest {errors.max():.2g}"
