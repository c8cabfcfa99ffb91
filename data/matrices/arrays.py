"""Matrices from NumPy arrays, in memory or in an NPZ file."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scatterzoo.core.errors import UserError, nearest
from scatterzoo.data.matrices.layout import Layout, check_size
from scatterzoo.data.matrices.ragged import Matrices

_KEYS = ("features", "pairs", "nodes", "sizes", "d", "form", "matrix", "names")


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a file, loaded without running anything in it."""
    if not path.is_file():
        raise UserError(f"{path} does not exist or is not a file.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{path} is cut off, is not an NPZ file or holds Python objects ({error}). Save plain "
            "arrays with numpy.savez, and pad matrices of different sizes."
        ) from None


def from_arrays(
    arrays: Mapping[str, Any],
    source: str,
    layout: Layout | None,
    limit: int | None = None,
    setting: str = "",
) -> tuple[Matrices, Layout]:
    """Check and convert the arrays. With a ``layout``, their features must fit it."""
    given = _Arrays(arrays, source)
    features = given.get("features", "M, P, F", (None, None, None))
    count, width = features.shape[:2]
    pairs, n = _pairs(given, count, width)
    sizes = given.get("sizes", "M", (count,), whole=True) if "sizes" in given else np.full(count, n)
    if count == 0 or sizes.min() < 1 or sizes.max() > n:
        raise UserError(f"{source} must hold a matrix or more, each with sizes from 1 to {n}.")
    check_size(f"A matrix of {source}", int(sizes.max()), limit, setting)

    real = np.arange(n) < sizes[:, None]  # [M, n]
    listed = (pairs.min(-1) >= 0) & (pairs.max(-1) < sizes[:, None])  # [M, P]
    owner, local = listed.nonzero()[0], np.broadcast_to(pairs, (count, width, 2))[listed]
    if len(np.unique((owner * n + local.min(1)) * n + local.max(1))) < len(local):
        raise UserError(f"{source}: pairs names an entry twice. (i, j) and (j, i) are one entry.")
    nodes = np.zeros((count, n, 0))
    if "nodes" in given:
        nodes = given.get("nodes", "M, n, G", (count, n, None))
    d = _directions(given, count, n)
    names = given.values.get("names", np.arange(count))
    if names.shape != (count,):
        raise UserError(f"{source}: names must have shape ({count},), not {names.shape}.")
    matrices = Matrices(
        names=names.astype(str),
        sizes=torch.tensor(sizes),
        counts=torch.tensor(listed.sum(1)),
        nodes=given.finite("nodes", nodes[real], real.nonzero()[0]),
        pairs=torch.tensor(local + (sizes.cumsum() - sizes)[owner, None]),
        features=given.finite("features", features[listed], owner),
        d=given.finite("d", d.transpose(0, 2, 1)[real], real.nonzero()[0]).T.contiguous(),
    )
    if "matrix" in given:
        matrices = _with_entries(given, matrices, real, owner, local)
    if "form" in given:
        shape = (count,) if given.values["form"].ndim == 1 and d.shape[1] == 1 else d.shape[:2]
        forms = given.get("form", "M] or [M, K", shape).reshape(count, -1)
        matrices = replace(matrices, forms=given.finite("form", forms, np.arange(count)).T)

    found = features.shape[2], nodes.shape[2]
    if layout and found != (wanted := tuple(map(len, layout))):
        raise UserError(
            f"{source} has {found[0]} features a pair and {found[1]} a node, but the model takes "
            f"{wanted[0]} and {wanted[1]}."
        )
    return matrices, layout or Layout(
        tuple(f"feature {k}" for k in range(found[0])), tuple(f"node {k}" for k in range(found[1]))
    )


class _Arrays:
    def __init__(self, arrays: Mapping[str, Any], source: str) -> None:
        self.source, self.values = source, dict[str, np.ndarray]()
        for key, value in arrays.items():
            if key not in _KEYS:  # A misspelt `d` would otherwise become all ones.
                raise UserError(f"{source} has an unknown array {key!r}. {nearest(key, _KEYS)}")
            try:
                self.values[key] = np.asarray(
                    value.detach().cpu() if isinstance(value, Tensor) else value
                )
            except ValueError:
                raise UserError(f"{source}: {key} is ragged. Pad it, and give sizes.") from None

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(
        self, key: str, axes: str, shape: tuple[int | None, ...], *, whole: bool = False
    ) -> np.ndarray:
        if key not in self:
            raise UserError(f"{self.source} needs an array {key!r} of shape [{axes}].")
        value = self.values[key]
        if value.dtype.kind not in ("iu" if whole else "biuf"):
            kind = "integers" if whole else "real numbers"
            raise UserError(f"{self.source}: {key} must hold {kind}, not {value.dtype}.")
        if value.ndim != len(shape) or any(
            wanted not in (None, found) for wanted, found in zip(shape, value.shape, strict=True)
        ):
            here = ", ".join("any" if length is None else str(length) for length in shape)
            raise UserError(
                f"{self.source}: {key} must have shape [{axes}], here [{here}], not "
                f"{list(value.shape)}."
            )
        return value.astype(np.int64) if whole else value

    def finite(self, key: str, rows: np.ndarray, owner: np.ndarray) -> Tensor:
        values = torch.tensor(rows, dtype=torch.float32)
        if len(bad := (~values.isfinite()).nonzero()):
            raise UserError(f"{self.source}: {key}[{owner[int(bad[0, 0])]}] is not all finite.")
        return values


def _pairs(given: _Arrays, count: int, width: int) -> tuple[np.ndarray, int]:
    """The pairs, ``[M or 1, P, 2]``, and the padded size ``n``."""
    if "pairs" not in given:
        n = (1 + math.isqrt(8 * width + 1)) // 2
        if n * (n - 1) // 2 != width:
            raise UserError(
                f"{given.source}: features has {width} pairs a matrix, which is not n(n-1)/2 for "
                "any n. Give the upper triangle without its diagonal, or add pairs."
            )
        return np.stack(np.triu_indices(n, 1), -1)[None], n
    shape = (width, 2) if given.values["pairs"].ndim == 2 else (count, width, 2)
    pairs = given.get("pairs", "P, 2] or [M, P, 2", shape, whole=True)
    pairs = pairs[None] if pairs.ndim == 2 else pairs
    if ((pairs[..., 0] == pairs[..., 1]) & (pairs[..., 0] >= 0)).any():
        raise UserError(f"{given.source}: pairs holds an (i, i). Describe the diagonal in nodes.")
    largest = int(pairs.max(initial=0))
    axes = {"nodes": -2, "matrix": -1, "d": -1}
    stated = [
        given.values[k].shape[a]
        for k, a in axes.items()
        if k in given and given.values[k].ndim >= -a
    ]
    if "sizes" in given:
        sizes = given.get("sizes", "M", (count,), whole=True)
        if len(pairs) > 1 and (pairs >= sizes[:, None, None]).any():
            raise UserError(f"{given.source}: pairs names a node beyond sizes. Pad with -1.")
        stated.append(max(int(sizes.max(initial=1)), largest + 1))
    n = stated[0] if stated else largest + 1
    if largest >= n:
        raise UserError(f"{given.source}: pairs names node {largest} of {n}. Number them from 0.")
    return pairs, n


def _directions(given: _Arrays, count: int, n: int) -> np.ndarray:
    """``[M, K, n]``."""
    if "d" not in given:
        return np.ones((count, 1, n), np.float32)
    found = given.values["d"].shape
    first = 1 if found[:1] == (1,) else count
    shape = {1: (n,), 2: (first, n)}.get(len(found), (first, None, n))
    d = given.get("d", "n], [M, n] or [M, K, n", shape)
    d = d if d.ndim == 3 else d.reshape(-1, 1, n)
    return np.broadcast_to(d, (count, *d.shape[1:]))


def _with_entries(
    given: _Arrays, matrices: Matrices, real: np.ndarray, owner: np.ndarray, local: np.ndarray
) -> Matrices:
    count, n = real.shape
    true = given.get("matrix", "M, n, n", (count, n, n))
    true = np.where(real[:, :, None] & real[:, None], true, 0)
    true = given.finite("matrix", true, np.arange(count)).numpy()
    lopsided = abs(true - true.swapaxes(1, 2)).max((1, 2)) > 1e-4 * abs(true).max((1, 2))
    if lopsided.any():
        raise UserError(f"{given.source}: matrix[{lopsided.argmax()}] is not symmetric.")
    entries, diagonal = true[owner, *local.T], true.diagonal(0, 1, 2)[real]
    true[owner, local.min(1), local.max(1)] = 0
    if (unlisted := np.triu(true, 1)).any():
        k, i, j = np.argwhere(unlisted)[0]
        raise UserError(
            f"{given.source}: matrix[{k}, {i}, {j}] is not zero, but pairs does not list it. List "
            "it, or give form instead of matrix."
        )
    known = replace(matrices, diagonal=torch.tensor(diagonal), entries=torch.tensor(entries))
    return known.with_d(known.d)
