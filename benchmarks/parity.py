"""Check the values and gradients of the ``_nd`` functions against TensorFlow and JAX.

    python -m benchmarks.parity [--problems 200] [--seed 0]

Random problems, with repeated coordinates and batch axes, must agree. Then each deliberate
difference is shown with what every library returns. Exits with 1 on a disagreement.
"""

import argparse
import os
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from benchmarks.harness import peer
from scatterzoo import layers

Array = np.ndarray


@dataclass
class Problem:
    """``job`` is ``gather``, ``scatter`` (a sum with no base) or a reduction into the base."""

    job: str
    base: Array
    indices: Array
    updates: Array
    batch_dims: int = 0
    out_of_range: Any = "raise"

    def weights(self) -> Array:
        """The output gradient: 1, 2, 3 and so on."""
        like = self.updates if self.job == "gather" else self.base
        return np.arange(1, like.size + 1, dtype=np.float32).reshape(like.shape)

    def full_indices(self) -> Array:
        """The coordinates with the batch axes spelled out, for calls that have no batch_dims."""
        batch = np.indices(self.indices.shape[:-1])[: self.batch_dims]
        return np.concatenate([np.moveaxis(batch, 0, -1), self.indices], axis=-1)


def ours(p: Problem) -> list[Array]:
    """The value, then the gradients of the base and the updates."""
    base, updates = (torch.tensor(x, requires_grad=True) for x in (p.base, p.updates))
    indices = torch.tensor(p.indices)
    options: Any = {"batch_dims": p.batch_dims, "out_of_range": p.out_of_range}
    if p.job == "gather":
        out = layers.gather_nd(base, indices, **options)
    elif p.job == "scatter":
        out = layers.scatter_nd(indices, updates, base.shape, **options)
    else:
        out = layers.scatter_nd_update(base, indices, updates, **options | {"reduce": p.job})
    grads = torch.autograd.grad(
        out, (base, updates), torch.tensor(p.weights()), materialize_grads=True
    )
    return [x.detach().numpy() for x in (out, *grads)]


def by_tensorflow(p: Problem) -> list[Array]:
    import tensorflow as tf

    base, updates, indices = tf.constant(p.base), tf.constant(p.updates), p.full_indices()
    with tf.device("CPU"), tf.GradientTape() as tape:
        tape.watch([base, updates])
        if p.job == "gather":
            out = tf.gather_nd(base, p.indices, batch_dims=p.batch_dims)
        elif p.job == "scatter":
            out = tf.scatter_nd(indices, updates, p.base.shape)
        else:
            name = {"replace": "update", "sum": "add"}.get(p.job, p.job)
            out = getattr(tf, f"tensor_scatter_nd_{name}")(base, indices, updates)
    grads = tape.gradient(out, [base, updates], tf.constant(p.weights()), "zero")
    return [tf.convert_to_tensor(x).numpy() for x in (out, *grads)]


def by_jax(p: Problem) -> list[Array]:
    import jax

    at = tuple(np.moveaxis(p.full_indices(), -1, 0))
    mode = {"raise": None, "drop": "drop", "clamp": "clip"}[p.out_of_range]

    def forward(base: Any, updates: Any) -> Any:
        if p.job == "gather":
            return base.at[at].get(mode=mode, fill_value=0)
        name = {"replace": "set", "sum": "add", "scatter": "add"}.get(p.job, p.job)
        start = jax.numpy.zeros_like(base) if p.job == "scatter" else base
        return getattr(start.at[at], name)(updates, mode=mode)

    @jax.jit
    def both(base: Any, updates: Any) -> list[Any]:
        out, backward = jax.vjp(forward, base, updates)
        return [out, *backward(p.weights())]

    return [np.asarray(x) for x in both(p.base, p.updates)]


def random_problem(rng: random.Random) -> Problem:
    numbers = np.random.default_rng(rng.getrandbits(32))

    def axes(fewest: int, most: int) -> list[int]:
        return [rng.randint(1, 4) for _ in range(rng.randint(fewest, most))]

    batch, addressed, points, inner = axes(0, 2), axes(1, 3), axes(1, 2), axes(0, 1)
    policy = rng.choice(["raise", "raise", "drop", "clamp"])
    limits = np.add(addressed, policy != "raise")
    return Problem(
        rng.choice(["gather", "scatter", "replace", "sum", "min", "max"]),
        numbers.integers(-3, 4, [*batch, *addressed, *inner]).astype(np.float32),  # many ties
        numbers.integers(0, limits, [*batch, *points, len(addressed)]),
        numbers.integers(-3, 4, [*batch, *points, *inner]).astype(np.float32),
        len(batch),
        policy,
    )


def comparable(library: str, p: Problem) -> int:
    """How many of the value, the base's gradient and the updates' gradient should agree.

    `differences` shows why the others do not.
    """
    if library == "TensorFlow":
        return 0 if p.out_of_range != "raise" else 2 if p.job == "replace" else 3
    return 1 if p.out_of_range == "clamp" and p.job in ("min", "max") else 3


def differences() -> Iterator[tuple[str, Problem]]:
    def problem(job: str, base: list[float], at: list[int], updates: list[float]) -> Problem:
        return Problem(job, np.float32(base), np.array(at)[:, None], np.float32(updates))  # type: ignore[arg-type]

    yield "replace twice at one place", problem("replace", [0, 0], [0, 0], [5, 7])
    yield "max with a NaN", problem("max", [0], [0, 0], [np.nan, 1])
    yield "max at a clamped index", replace(problem("max", [0, 0], [2], [5]), out_of_range="clamp")
    yield "scatter at -1", problem("scatter", [0, 0], [-1], [5])
    yield "scatter past the end", problem("scatter", [0, 0], [2], [5])
    yield "gather past the end", problem("gather", [5, 7], [2], [0])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Check the _nd functions against their peers.")
    parser.add_argument("--problems", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    known = {"TensorFlow": ("tensorflow", by_tensorflow), "JAX": ("jax", by_jax)}
    peers: dict[str, Callable[[Problem], list[Array]]] = {
        library: run for library, (module, run) in known.items() if peer(module)
    }
    if not peers:
        parser.error("needs TensorFlow or JAX: pip install -r benchmarks/requirements.txt")

    rng = random.Random(args.seed)
    compared: Counter[str] = Counter()
    failed: Counter[str] = Counter()
    for number in range(args.problems):
        p = random_problem(rng)
        expected = ours(p)
        for library, run in peers.items():
            if parts := comparable(library, p):
                compared[library] += 1
                pairs = zip(expected[:parts], run(p), strict=False)
                atol = 1e-6 * p.weights().max()
                if not all(a.shape == b.shape and np.allclose(a, b, atol=atol) for a, b in pairs):
                    failed[library] += 1
                    print(f"problem {number} ({p.job}, {p.out_of_range}): {library} disagrees")
    for library, count in compared.items():
        print(f"{library}: {count - failed[library]} of {count} problems agree")

    print("\nValue, gradient of the base and gradient of the updates, in corner cases:")
    for title, p in differences():
        print(title)
        for library, run in {"scatterzoo": ours, **peers}.items():
            try:
                shown = "  ".join(str(x.round(2)) for x in run(p))
            except Exception as error:  # each library has its own error classes
                shown = f"raises {type(error).__name__}"
            print(f"  {library:<11}{shown}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
