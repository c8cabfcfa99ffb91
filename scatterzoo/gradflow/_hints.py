"""What to do about each kind of cut."""

from __future__ import annotations

_SELECT = "scatterzoo.layers.topk_mask or select_topk, which choose and still pass gradient"
_KEEP = "To write values by index, use scatterzoo.layers.scatter_nd or copy_log_probs."

_HINTS = {
    "detach data": f"Remove it and use the tensor itself. {_KEEP}",
    "no_grad inference_mode": "Move this line out of the block, or decorator, that turns "
    "gradients off.",
    "tensor as_tensor asarray new_tensor": "This copies the numbers into a new leaf. Join tensors "
    "with torch.stack, or build a matrix with scatterzoo.layers.symmetric_from_triu or scatter_nd.",
    "Parameter Variable": "This wraps a computed value as a new leaf, and gradient stops at a "
    "leaf. Use the value itself; .retain_grad() keeps its .grad.",
    "argmax argmin argsort sort topk max min kthvalue median mode multinomial nonzero argwhere": (
        f"Indices have no gradient. Use {_SELECT}."
    ),
    "gt ge lt le eq ne bool heaviside": f"A comparison has no gradient. Use {_SELECT}.",
    "long int short char byte to type type_as bucketize searchsorted": "Integers have no "
    "gradient. Index with the float itself: scatterzoo.layers.interpolate_index, sample or splat.",
    "round floor ceil trunc sign sgn floor_divide div": "Its gradient is always zero. For a "
    "position, use scatterzoo.layers.interpolate_index or sample. For a straight-through gradient, "
    "use scatterzoo.gradflow.override_gradient.",
    "grid_sample": "With mode='nearest' the grid's gradient is always zero. Use "
    "scatterzoo.layers.sample with order=1.",
    "bernoulli poisson": f"A random draw has no gradient. Use {_SELECT}, with training=True.",
    "normal": "A random draw has no gradient. Write mean + std * torch.randn_like(std).",
    "checkpoint": "A reentrant checkpoint passes no gradient unless one of its arguments requires "
    "some. Pass use_reentrant=False.",
    "grad": "Pass create_graph=True to use a gradient in the loss.",
}
_BY_OP = {op: hint for ops, hint in _HINTS.items() for op in ops.split()}

LEFT_AS_NUMBER = (
    "If this value goes on to the loss, keep it a tensor: join with torch.stack, and use "
    "scatterzoo.layers.symmetric_from_triu or scatter_nd to build, interpolate_index to look up."
)
LEFT_AS_ARRAY = (
    "If this array goes on to the loss, compute with torch instead (scatterzoo.layers.scatter for "
    "np.add.at), or give the step a backward with scatterzoo.gradflow.custom_gradient."
)
DELIBERATE = (
    "For a distribution, use rsample(). Otherwise freeze the tensors that are not to train."
)


def hint_for(op: str) -> str:
    return _BY_OP.get(
        op, "PyTorch has no gradient for this. Write one with scatterzoo.gradflow.custom_gradient."
    )
