"""The copy model as the application trains, scores and runs it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Natural, NonNegative, Share
from scatterzoo.core.task import History, Result, Task
from scatterzoo.data.text.batch import Example, encode
from scatterzoo.data.text.tokens import (
    END,
    PAD,
    SPECIALS,
    Vocabulary,
    detokenize,
    tag_tokens,
    tokenize,
)
from scatterzoo.models.copynet import metrics as scoring
from scatterzoo.models.copynet.decoders import PointerDecoder, Steps
from scatterzoo.models.copynet.figures import Trace, attention_figure, copy_figure
from scatterzoo.models.copynet.network import CopyNetwork, coverage_loss
from scatterzoo.models.copynet.predict import Prediction, Query, parse, predict_file
from scatterzoo.models.copynet.search import Hypothesis, Search, beam_search

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SEARCH_TOKENS = 40_000  # source tokens times hypotheses that are decoded at once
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
        self.search, self.longest_target = search, longest_target
        self.metrics, self.lowercase_bleu = metrics, lowercase_bleu
        self.tokens, self.columns = tokens, columns
        self.truncate_source, self.max_source_length = truncate_source, max_source_length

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
        search = self.search if final else dataclasses.replace(self.search, beam_size=1, n_best=1)
        found = self._search(source, tags, search)
        losses = self.network.nll(self.network(source, tags, target), source, target, "none")
        results = []
        for i, loss in enumerate(
            zip(losses.sum(1).tolist(), (target != PAD).sum(1).tolist(), strict=True)
        ):
            prediction, references = (
                self._text(found[i][0], batch["unknown"][i]),
                batch["references"][i],
            )
            result = dict(zip(self.columns, batch["text"][i], strict=False))
            result |= {"reference": references[0], "prediction": prediction, "_loss": list(loss)}
            result |= {"group": batch["group"][i]} if batch["group"][i] else {}
            result |= scoring.score(
                prediction,
                references,
                metrics=self.metrics,
                unit=self.tokens,
                vocabulary=self.vocabulary,
                lowercase_bleu=self.lowercase_bleu,
            )
            results.append(result)
        return results

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return scoring.summarize(results)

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
        return list(self._decode(queries, self.search.but(**search)))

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
        predict_file(
            lambda queries: self._decode(queries, search),
            input,
            output,
            columns=[column or self.columns[0], *self.columns[1:]],
            table=True if column and table is None else table,
            delimiter=delimiter,
            n_best=search.n_best,
        )

    def figures(self, batch: dict[str, Any], history: History) -> dict[str, Figure]:
        count = len(batch["source"])
        traces = [self._trace(batch, row) for row in sorted({count // 2, count - 1})]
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

    def _decode(self, queries: Iterable[Query], search: Search) -> Iterator[list[Prediction]]:
        """Decode a stream, a thousand at a time, in batches of like length."""
        stream, count, truncated, unfinished, strange = iter(queries), 0, 0, 0, set[str]()
        while chunk := list(islice(stream, 1000)):
            examples = [
                Example(tokenize(q.source, self.tokens), [], tag_tokens(q.tags)) for q in chunk
            ]
            for query, example in zip(chunk, examples, strict=True):
                truncated += len(example.source) > (self.truncate_source or len(example.source))
                example.source = example.source[: self.truncate_source]
                strange.update(tag for tag in example.tags if tag not in self.vocabulary.ids)
                if len(example.source) > self.max_source_length:
                    raise UserError(
                        f"{query.where}: the source has {len(example.source):,} tokens, and the "
                        f"limit is {self.max_source_length:,}. Split it, or raise "
                        "model.max_source_length."
                    )
            results = [[Prediction("", 0.0)] for _ in chunk]  # An empty input has an empty output.
            order = sorted(
                (i for i, e in enumerate(examples) if e.source),
                key=lambda i: len(examples[i].source),
            )
            while order:
                rows = max(
                    _SEARCH_TOKENS // (len(examples[order[-1]].source) + 30) // search.width, 1
                )
                order, rows_now = order[:-rows], order[-rows:]
                batch = encode([examples[i] for i in rows_now], self.vocabulary)
                with self.evaluating():
                    found = self._search(
                        batch.source.to(self.device), batch.tags.to(self.device), search
                    )
                for i, hypotheses, unknown in zip(rows_now, found, batch.unknown, strict=True):
                    results[i] = [Prediction(self._text(h, unknown), h.score) for h in hypotheses]
                    unfinished += hypotheses[0].cut
            count += len(chunk)
            yield from results
        for number, message in (
            (truncated, f"inputs were cut to {self.truncate_source} tokens, as in training"),
            (
                unfinished,
                "outputs were cut off at the longest allowed; see model.search.max_length",
            ),
        ):
            if number:
                warnings.warn(f"{number:,} of {count:,} {message}.", stacklevel=2)
        if strange:
            listing = ", ".join(sorted(strange)[:10])
            warnings.warn(f"Tags that the model never saw were ignored: {listing}.", stacklevel=2)

    def _search(self, source: Tensor, tags: Tensor, search: Search) -> list[list[Hypothesis]]:
        return beam_search(self.network, source, tags, search, spare=self.longest_target)

    def _text(self, hypothesis: Hypothesis, unknown: list[str]) -> str:
        return detokenize(self.vocabulary.spell(hypothesis.ids, unknown), self.tokens)

    def _trace(self, batch: dict[str, Any], row: int) -> Trace:
        source, tags = batch["source"][row, None], batch["tags"][row, None]
        source = source[:, : int((source != PAD).sum())]
        ids = [*self._search(source, tags, self.search)[0][0].ids, END]
        output = source.new_tensor([ids])
        steps = self.network(source, tags, output)
        copies = self.network.copy_probs(steps, source)[0] * (source == output.T)  # [T, S]
        origin = copies * self.network.nll(steps, source, output, "none").T.exp()
        tokens = (
            self.vocabulary.spell(x, batch["unknown"][row]) for x in (source[0].tolist(), ids)
        )
        return Trace(*tokens, steps.attention[0].cpu().numpy(), origin.cpu().numpy())  # type: ignore[call-arg]
