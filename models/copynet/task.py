"""The copy model as the application trains, scores and runs it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from scatterzoo.core.settings import Count, Natural, NonNegative, Share
from scatterzoo.core.task import History, Result, Task
from scatterzoo.data.text.tokens import (
    PAD,
    SPECIALS,
    Vocabulary,
)
from scatterzoo.models.copynet.decoders import PointerDecoder, Steps
from scatterzoo.models.copynet.figures import attention_figure, copy_figure
from scatterzoo.models.copynet.metrics import score, summarize
from scatterzoo.models.copynet.network import CopyNetwork, coverage_loss
from scatterzoo.models.copynet.predict import parse, predict_file
from scatterzoo.models.copynet.search import Search
from scatterzoo.models.copynet.writer import Prediction, Writer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WORD_ROWS = ("embedding.weight", "decoder.generate.weight", "decoder.generate.bias")


class CopyTask(Task):
    """Text to text. ``configs/model/copynet.yaml`` explains the settings.

    The arguments from ``vocabulary`` on are facts of the training data.
    """

    kind = "copynet"
    architecture = (
        *("encoder", "decoder", "copy", "cursor", "embedding_size", "encoder_size", "hidden_size"),
        *("attention_size", "encoder_layers", "decoder_layers", "heads"),
    )

    def __init__(
        self,
        *,
        encoder: Literal["gru", "lstm", "transformer"],
        decoder: Literal["copynet", "pointer", "transformer"],
        copy: bool,
        cursor: bool,
        embedding_size: Count,
        encoder_size: Count,
        hidden_size: Count,
        attention_size: Count,
        encoder_layers: Count,
        decoder_layers: Count,
        heads: Count,
        dropout: Share,
        coverage_from: Natural | None,
        coverage_weight: NonNegative,
        search: Search,
        metrics: list[Literal["bleu", "rouge"]],
        lowercase_bleu: bool,
        max_source_length: Count,
        vocabulary: list[str],
        tokens: Literal["word", "character"],
        columns: list[str],
        truncate_source: Count | None,
        longest_target: Natural,
    ) -> None:
        super().__init__()
        self.vocabulary = Vocabulary(vocabulary)
        self.network = CopyNetwork(
            len(self.vocabulary),
            **{name: self.settings[name] for name in self.architecture},
            coverage=coverage_from is not None,
            dropout=dropout,
        )
        self.coverage_from, self.coverage_weight = coverage_from, coverage_weight
        self.search, self.columns = search, columns
        self._writer = Writer(
            self.network,
            self.vocabulary,
            tokens,
            truncate_source,
            max_source_length,
            longest_target,
        )
        self._score = partial(
            score,
            metrics=metrics,
            unit=tokens,
            vocabulary=self.vocabulary,
            lowercase_bleu=lowercase_bleu,
        )

    def loss(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        source, target = batch["source"], batch["target"]
        covering = self.coverage_from is not None and self.global_step >= self.coverage_from
        if isinstance(self.network.decoder, PointerDecoder):
            self.network.decoder.learn_coverage = covering
        steps = self.network(source, batch["tags"], target)
        logged = {"loss": self.network.nll(steps, source, target)}
        if covering:
            logged["coverage"] = coverage_loss(steps.attention, target != PAD)
            logged["loss"] = logged["loss"] + self.coverage_weight * logged["coverage"]
        with torch.no_grad():  # A few rows show the trend, without a second pass over all B*T*V.
            few = Steps(*(x if x is None else x[:4] for x in steps))  # type: ignore[arg-type]
            copied, real = self.network.copy_probs(few, source[:4]).sum(-1), target[:4] != PAD
            logged["copy_share"] = (copied * real).sum() / real.sum()
        return logged

    def assess(self, batch: dict[str, Any], *, final: bool) -> list[Result]:
        source, tags, target = batch["source"], batch["tags"], batch["target"]
        search = self.search if final else self.search.but(beam_size=1, n_best=1)
        losses = self.network.nll(self.network(source, tags, target), source, target, "none")
        totals = torch.stack([losses.sum(1), (target != PAD).sum(1)], 1).tolist()
        results = []
        for i, (best, *_) in enumerate(self._writer.search(source, tags, search)):
            prediction = self._writer.text(best, batch["unknown"][i])
            references = batch["references"][i]
            result = dict(zip(self.columns, batch["text"][i], strict=False))
            result |= {"reference": references[0], "prediction": prediction, "_loss": totals[i]}
            result |= {"group": batch["group"][i]} if batch["group"][i] else {}
            results.append(result | self._score(prediction, references))
        return results

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return summarize(results)

    def predict(self, inputs: Any, **search: Any) -> Any:
        """The best output for a text, or a list of them for a list of texts.

        A model with tags takes ``(source, tags)`` pairs, or texts that end in their tags. Keyword
        arguments replace those of ``model.search``.
        """
        if isinstance(inputs, str):
            return self.predict([inputs], **search)[0]
        return [found[0].text for found in self.candidates(inputs, **search)]

    def candidates(self, inputs: Iterable[Any], **search: Any) -> list[list[Prediction]]:
        """Each input's ``n_best`` outputs, best first, with their ``text`` and ``score``."""
        tagged, inputs = len(self.columns) > 1, [inputs] if isinstance(inputs, str) else inputs
        queries = (parse(value, tagged, f"Input {i}") for i, value in enumerate(inputs))
        with self.evaluating():
            return list(self._writer.write(queries, self.search.but(**search)))

    def predict_file(
        self,
        input: str,
        output: str | None,
        *,
        column: str | None = None,
        table: bool | None = None,
        delimiter: str | None = None,
        n_best: Count | None = None,
    ) -> None:
        """Decode the lines of a text file or the rows of a table.

        Args:
            column: The table's column of sources, if not the one that the model was trained on.
            table: Whether the input is a table. By default its name or `column` tells.
            delimiter: What separates the table's cells, if it is not to be detected.
            n_best: Write this many outputs for each input, with their scores.
        """
        search = self.search.but(n_best=n_best or self.search.n_best)
        with self.evaluating():
            predict_file(
                partial(self._writer.write, search=search),
                input,
                output,
                columns=[column or self.columns[0], *self.columns[1:]],
                table=True if column and table is None else table,
                delimiter=delimiter,
                n_best=search.n_best,
            )

    def figures(self, batch: dict[str, Any], history: History) -> dict[str, Figure]:
        examples = list(zip(batch["source"], batch["tags"], batch["unknown"], strict=True))
        rows = sorted({len(examples) // 2, len(examples) - 1})
        traces = [self._writer.trace(*examples[row], self.search) for row in rows]
        figures = {"Copied tokens": copy_figure(traces)} if self.network.copy else {}
        return figures | {"Attention": attention_figure(traces)}

    def inherit(self, source: Task) -> list[str]:
        """Rows that belong to a token follow it to its place in the new vocabulary."""
        assert isinstance(source, CopyTask)
        ours, theirs = self.network.state_dict(), source.network.state_dict()
        fresh = {name: ours[name].clone() for name in _WORD_ROWS}
        notes = [note for note in super().inherit(source) if not any(n in note for n in _WORD_ROWS)]
        shared = [token for token in self.vocabulary.tokens if token in source.vocabulary.ids]
        new, old = (
            [*range(len(SPECIALS)), *(task.vocabulary.ids[token] for token in shared)]
            for task in (self, source)
        )
        for name, rows in fresh.items():
            if rows.shape[1:] == theirs[name].shape[1:]:
                rows[new] = theirs[name][old].to(rows)
            else:
                notes.append(f"network.{name} is resized and starts afresh")
            ours[name].copy_(rows)
        if self.vocabulary.tokens != source.vocabulary.tokens:
            notes.append(
                f"the vocabulary is resized from {len(source.vocabulary):,} to "
                f"{len(self.vocabulary):,} tokens, of which {len(new):,} keep their weights"
            )
        return notes
