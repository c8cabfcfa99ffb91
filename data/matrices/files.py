"""Users' own matrices, from an NPZ file, a table or memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from scatterzoo.core.data import Split
from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Natural
from scatterzoo.core.streams import note
from scatterzoo.core.tables import read_table
from scatterzoo.data.matrices import memory
from scatterzoo.data.matrices.arrays import from_arrays, read_npz
from scatterzoo.data.matrices.layout import Columns, Layout
from scatterzoo.data.matrices.ragged import Matrices
from scatterzoo.data.matrices.splits import SplitFiles
from scatterzoo.data.matrices.table import read_pair_table

MAX_SIZE = 1_000_000
_USUAL_COLUMNS = Columns()


def read_matrices(
    path: Path | str,
    columns: Columns,
    layout: Layout | None,
    *,
    features: Sequence[str] | None = None,
    decimal: str | None,
    limit: int,
    setting: str,
    encoding: str | None = None,
    tell: Callable[[str], None] = note,
) -> tuple[Matrices, Layout]:
    """Read either format. ``setting`` is what raises ``limit``, the most nodes in a matrix.

    ``tell`` is given a line that says which of a table's columns were used as what.
    """
    if Path(path).suffix.lower() == ".npz":
        return from_arrays(read_npz(Path(path)), str(path), layout, limit, setting)
    table = read_table(path, columns=[columns.matrix, columns.i, columns.j], encoding=encoding)
    return read_pair_table(
        table,
        columns,
        layout,
        features=features,
        decimal=decimal,
        limit=limit,
        setting=setting,
        tell=tell,
    )


class MatrixFiles(SplitFiles):
    """Matrices with their true entries, their observed forms, or both.

    Args:
        columns: What a table calls each column that is not a feature.
        features: The columns to learn from. None: all the others that hold numbers.
        directions: Random ``d`` for each training matrix, where its entries are known.
        decimal: A table's decimal mark. None: worked out from the table.
        encoding: A table's text encoding. None: detected.
        max_size: The most nodes in a matrix.
    """

    kind = "matrices"

    def __init__(
        self,
        *,
        columns: Columns = _USUAL_COLUMNS,
        features: list[str] | None = None,
        directions: Natural = 8,
        decimal: Literal["point", "comma"] | None = None,
        encoding: str | None = None,
        max_size: Count = MAX_SIZE,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.columns, self.features, self.decimal = columns, features, decimal
        self.directions, self.encoding, self.max_size = directions, encoding, max_size
        self._column_notes: list[str] = []
        self._layout: Layout | None = None

    def batch(self, split: Split, ids: list[int], generator: torch.Generator) -> Matrices:
        batch = super().batch(split, ids, generator)
        return batch.with_random_d(self.directions, generator) if split == "train" else batch

    def learn_metadata(self) -> dict[str, Any]:
        matrices, layout = self._whole
        has_diagonal = matrices.diagonal is not None and bool(matrices.diagonal.any())
        return layout.metadata(
            self.columns, has_diagonal=has_diagonal or bool(layout.node_features)
        )

    def use_metadata(self, metadata: dict[str, Any]) -> None:
        if "pair_features" not in metadata:
            raise UserError("This model was not trained on lists of pairs. Choose its own data.")
        super().use_metadata(metadata)
        self._layout = Layout(tuple(metadata["pair_features"]), tuple(metadata["node_features"]))

    def notes(self) -> list[str]:
        if self._column_notes or "train" not in self._splits:
            return self._column_notes + super().notes()
        pairs, nodes = (", ".join(names) or "none" for names in self._whole[1])
        return [f"Features of pairs: {pairs}. Features of nodes: {nodes}.", *super().notes()]

    def read_apart(self, split: Split) -> Matrices:
        return self._read(split, self._layout or self._whole[1])[0]

    def read_part(self, split: Split) -> Matrices:
        whole = self._whole[0]
        return whole.take(self.members(whole.names, split))

    @cached_property
    def _whole(self) -> tuple[Matrices, Layout]:
        return self._read("train", self._layout)

    def _read(self, split: Split, layout: Layout | None) -> tuple[Matrices, Layout]:
        limit: dict[str, Any] = {"limit": self.max_size, "setting": "data.max_size"}
        options = {"features": self.features, "decimal": self.decimal, **limit}
        options["tell"] = self._column_notes.append
        source: Path | str | None = split
        if split not in self.examples_in_memory:
            if (source := self.files[split]) is None:
                raise UserError(
                    "Name a table or an NPZ file with data.train=FILE or data.test=FILE."
                )
            matrices, layout = read_matrices(
                source, self.columns, layout, encoding=self.encoding, **options
            )
        elif isinstance(given := self.examples_in_memory[split], Mapping):
            matrices, layout = from_arrays(given, split, layout, **limit)
        elif memory.holds_arrays(examples := memory.listed(given, split)):
            matrices, layout = memory.as_matrices(examples, layout, **limit)
        else:
            table = memory.as_table(examples, split)
            matrices, layout = read_pair_table(table, self.columns, layout, **options)
        if matrices.forms is None:
            raise UserError(
                f"{source} has nothing to learn from or score against. A table needs a column "
                f"{self.columns.form!r} or {self.columns.entry!r} (data.columns.form and "
                "data.columns.entry rename them), and arrays need 'form' or 'matrix'."
            )
        return matrices, layout
