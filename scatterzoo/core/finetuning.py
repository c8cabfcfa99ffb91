"""Starting from trained weights, and freezing some of them."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import partial

from torch import Tensor, nn

from scatterzoo.core import renamed, weights
from scatterzoo.core.errors import UserError, nearest
from scatterzoo.core.kinds import targets
from scatterzoo.core.task import Task


def start_from(saved: weights.Saved, model: nn.Module) -> tuple[list[str], list[str]]:
    """Load what fits. Returns notes for the user, and the parameters that start afresh."""
    before = {name: tensor.clone() for name, tensor in model.named_parameters()}
    if isinstance(model, Task) and saved.kind and not targets(saved.settings):
        source = saved.build(type(model) if saved.kind == model.kind else None)
        notes, theirs = type(model).load_pretrained(model, source), source.state_dict()
    else:
        notes, theirs = weights.copy_fitting(saved.tensors, model), saved.tensors

    def afresh(name: str, tensor: Tensor) -> bool:
        """In whole or in part, as an output layer with a row for a new class does."""
        if name in theirs and theirs[name].equal(tensor):
            return False
        kept = tensor == before[name]
        return bool(kept.all() or (kept & (tensor != 0)).any())

    return notes, [name for name, tensor in model.named_parameters() if afresh(name, tensor)]


def freeze(model: nn.Module, patterns: str | list[str], afresh: Collection[str] = ()) -> str:
    """Fix the parameters that match a shell-style pattern, or lie in a module that does."""
    parameters, kind = dict(model.named_parameters()), getattr(model, "kind", "")
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        shapes = (pattern, f"{pattern}.*", f"*.{pattern}.*")
        for spell in (partial(renamed.released_name, kind), str):  # Old patterns keep their sense.
            if matched := [n for n in parameters if any(fnmatchcase(spell(n), s) for s in shapes)]:
                break
        if not matched:
            modules = {".".join(name.split(".")[:n]) for name in parameters for n in (1, 2)}
            raise UserError(f"freeze={pattern} matches no parameter. {nearest(pattern, modules)}")
        if untrained := [name for name in afresh if name in matched]:
            raise UserError(
                f"freeze={pattern} matches {', '.join(untrained)}, which starts afresh and would "
                "stay random. Use a narrower pattern."
            )
        for name in matched:
            parameters[name].requires_grad_(False)
    frozen = sum(not tensor.requires_grad for tensor in parameters.values())
    if frozen == len(parameters):
        raise UserError(f"freeze={patterns} leaves nothing to train. Use a narrower pattern.")
    for module in model.modules():  # A frozen normalisation keeps its running statistics too.
        if getattr(module, "track_running_stats", False) and any(
            not tensor.requires_grad for tensor in module.parameters()
        ):
            module.eval()
    return f"{frozen} of {len(parameters)} parameter tensors are frozen."
