"""Users' own matrices, from an NPZ file or a table."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Natural
from scatterzoo.data.matrices.arrays import from_arrays, read_npz
from scatterzoo.data.matrices.layout import Columns, Layout
from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.data.matrices.splits import SplitFiles
from scatterzoo.data.matrices.table import read_pair_table


def read_matrices(
    path: Path | str,
    columns: Columns,
    layout: Layout | None,
    *,
    features: Sequence[str] | None = None,
    decimal: str | None,
    limit: int,
    setting: str,
) -> tuple[Matrices, Layout]:
    """Read either format. ``setting`` is what raises ``limit``, the most nodes in a matrix."""
    if Path(path).suffix.lower() == ".npz":
        return from_arrays(read_npz(Path(path)), str(path), layout, limit, setting)
    return read_pair_table(
        path, columns, layout, features=features, decimal=decimal, limit=limit, setting=setting
    )


class MatrixFiles(SplitFiles):
    """Matrices with their true entries, their observed forms, or both."""

    kind = "matrices"

    def __init__(
        self,
        *,
        columns: Columns,
        features: list[str] | None,
        directions: Natural,
        decimal: Literal["point", "comma"] | None,
        max_size: Count,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.columns, self.features, self.decimal = columns, features, decimal
        self.directions, self.max_size = directions, max_size
        self._layout: Layout | None = None

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> Matrices:
        batch = super().batch(split, ids, generator)
        return batch.with_random_d(self.directions, generator) if split == "train" else batch

    def learn_facts(self) -> dict[str, Any]:
        matrices, layout = self._whole
        has_diagonal = matrices.diagonal is not None and bool(matrices.diagonal.any())
        return layout.facts(self.columns, has_diagonal=has_diagonal or bool(layout.node_features))

    def use_facts(self, facts: dict[str, Any]) -> None:
        if "pair_features" not in facts:
            raise UserError("This model was not trained on lists of pairs. Choose its own data.")
        super().use_facts(facts)
        self._layout = Layout(tuple(facts["pair_features"]), tuple(facts["node_features"]))

    def notes(self) -> list[str]:
        if "train" not in self._splits:
            return []
        pairs, nodes = (", ".join(names) or "none" for names in self._whole[1])
        return [f"Features of pairs: {pairs}. Features of nodes: {nodes}."]

    def read_file(self, path: Path) -> Matrices:
        return self._read(path, self._layout or self._whole[1])[0]

    def read_part(self, split: Split) -> Matrices:
        whole = self._whole[0]
        return whole.take(self.members(whole.names, split))

    @cached_property
    def _whole(self) -> tuple[Matrices, Layout]:
        if self.train is None:
            raise UserError("Name a table or an NPZ file with data.train=FILE or data.test=FILE.")
        return self._read(self.train, self._layout)

    def _read(self, path: Path, layout: Layout | None) -> tuple[Matrices, Layout]:
        matrices, layout = read_matrices(
            path,
            self.columns,
            layout,
            features=self.features,
            decimal=self.decimal,
            limit=self.max_size,
            setting="data.max_size",
        )
        if matrices.forms is None:
            raise UserError(
                f"{path} has nothing to learn from or score against. A table needs a column "
                f"{self.columns.form!r} or {self.columns.entry!r} (data.columns.form and "
                "data.columns.entry rename them), and an NPZ file an array 'form' or 'matrix'."
            )
        return matrices, layout
