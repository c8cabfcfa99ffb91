"""The LightningModule of the copy models: their loss, evaluation, predictions and figures."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from scatterzoo.core.errors import UserError
from scatterzoo.core.settings import Count, Natural, NonNegative, Share
from scatterzoo.core.task import History, Result, Task
from scatterzoo.data.text.tokens import MAX_SOURCE_LENGTH, SPECIALS, Unit
from scatterzoo.models.copynet import loading
from scatterzoo.models.copynet.figures import attention_figure, copy_figure
from scatterzoo.models.copynet.generator import Prediction, TextGenerator, in_batches
from scatterzoo.models.copynet.loading import Architecture, DecoderName, EncoderName
from scatterzoo.models.copynet.metrics import score, summarize
from scatterzoo.models.copynet.model import PAD, DecoderOutput, PointerDecoder, coverage_loss
from scatterzoo.models.copynet.predict import parse, predict_file
from scatterzoo.models.copynet.search import Search

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SCORES = 2**23  # of attention, in one pass of an evaluation
_TOKEN_ROWS = (
    "network.embedding.weight",
    "network.decoder.generate.weight",
    "network.decoder.generate.bias",
)


class CopyTask(Task):
    """Text to text with copying: CopyNet, the pointer-generator, or a Transformer that points.

    The arguments from ``vocabulary`` on are the data's ``model_metadata``.

    Args:
        encoder: ``gru``, ``lstm`` or ``transformer``.
        decoder: ``copynet`` (one shared softmax), ``pointer`` or ``transformer`` (both gated).
        copy: False gives the attention baseline.
        cursor: The ``copynet`` decoder keeps its place in the source. Not in the paper.
        encoder_size: The width of the encoder's states, both directions together.
        attention_size: The width of the ``pointer`` decoder's attention.
        decoder_layers: Of the ``transformer`` decoder. The recurrent ones have one layer.
        heads: Of either Transformer.
        coverage_from: The step at which coverage is switched on; None for never.
        coverage_weight: The factor on the coverage loss.
        search: How to decode. Validations during training are greedy.
        metrics: What to report besides exact match, the loss and accuracy on unknown words.
        lowercase_bleu: Whether BLEU ignores case.
        max_source_length: Prediction refuses a longer source.
    """

    kind = "copynet"
    architecture = (
        *("encoder", "decoder", "copy", "cursor", "embedding_size", "encoder_size", "hidden_size"),
        *("attention_size", "encoder_layers", "decoder_layers", "heads"),
    )
    not_pretrained = _TOKEN_ROWS  # `load_pretrained` takes these a token at a time.

    def __init__(
        self,
        *,
        encoder: EncoderName = Architecture.encoder,
        decoder: DecoderName = Architecture.decoder,
        copy: bool = Architecture.copy,
        cursor: bool = Architecture.cursor,
        embedding_size: Count = Architecture.embedding_size,
        encoder_size: Count = Architecture.encoder_size,
        hidden_size: Count = Architecture.hidden_size,
        attention_size: Count = Architecture.attention_size,
        encoder_layers: Count = Architecture.encoder_layers,
        decoder_layers: Count = Architecture.decoder_layers,
        heads: Count = Architecture.heads,
        dropout: Share = Architecture.dropout,
        coverage_from: Natural | None = None,
        coverage_weight: NonNegative = 1.0,
        search: Search = Search(),
        metrics: Sequence[Literal["bleu", "rouge"]] = ("bleu", "rouge"),
        lowercase_bleu: bool = False,
        max_source_length: Count = MAX_SOURCE_LENGTH,
        vocabulary: list[str],
        tokens: Unit,
        columns: list[str],
        truncate_source: Count | None,
        longest_target: Natural,
    ) -> None:
        super().__init__()
        try:
            self.network = loading.network(self.settings)
        except ValueError as error:  # Each opens with the name of the setting.
            raise UserError(f"model.{error}") from None
        self.vocabulary = self.network.vocabulary
        self.coverage_from, self.coverage_weight = coverage_from, coverage_weight
        self.search, self.columns = search, columns
        self._generator = TextGenerator(
            self.network, tokens, truncate_source, max_source_length, longest_target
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
        start = self.coverage_from
        covering = start is not None and (start == 0 or self.global_step >= start)
        if isinstance(self.network.decoder, PointerDecoder):
            self.network.decoder.learn_coverage = covering
        output = self.network.teacher_force(source, target, batch["tags"])
        logged = {"loss": self.network.nll(output, source, target)}
        if covering:
            logged["coverage"] = coverage_loss(output.attention, target != PAD)
            logged["loss"] = logged["loss"] + self.coverage_weight * logged["coverage"]
        with torch.no_grad():  # A few rows show the trend, without a second pass over all B*T*V.
            few = DecoderOutput(*(x[:4] for x in output if x is not None))
            copied, real = self.network.copy_probs(few, source[:4]).sum(-1), target[:4] != PAD
            logged["copy_share"] = (copied * real).sum() / real.sum()
        return logged

    def evaluation_step(self, batch: dict[str, Any], *, final: bool) -> list[Result]:
        source, tags, target = batch["source"], batch["tags"], batch["target"]
        search = self.search if final else self.search.but(beam_size=1, n_best=1)
        # Long texts go a few at a time, since attention's memory grows with both lengths.
        rows = max(_MOST_SCORES // (source.shape[1] * max(source.shape[1], target.shape[1])), 1)
        parts = zip(source.split(rows), target.split(rows), tags.split(rows), strict=True)
        losses = torch.cat([self._token_losses(*part) for part in parts])
        totals = torch.stack([losses.sum(1), (target != PAD).sum(1)], 1).tolist()
        results = []
        for i, (best, *_) in enumerate(self._generator.search(source, tags, search)):
            prediction = self._generator.text(best, batch["unknown"][i])
            references = batch["references"][i]
            result = dict(zip(self.columns, batch["text"][i], strict=False))
            result |= {"reference": references[0], "prediction": prediction, "_loss": totals[i]}
            result |= {"group": batch["group"][i]} if batch["group"][i] else {}
            results.append(result | self._score(prediction, references))
        return results

    def _token_losses(self, source: Tensor, target: Tensor, tags: Tensor) -> Tensor:
        output = self.network.teacher_force(source, target, tags)
        return self.network.nll(output, source, target, "none")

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
            return list(self._generator.generate(in_batches(queries), self.search.but(**search)))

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
                partial(self._generator.generate, search=search),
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
        traces = [self._generator.trace(*examples[row], self.search) for row in rows]
        figures = {"Copied tokens": copy_figure(traces)} if self.network.config.copy else {}
        return figures | {"Attention": attention_figure(traces)}

    def load_pretrained(self, source: Task) -> list[str]:
        """Rows that belong to a token follow it to its place in the new vocabulary."""
        assert isinstance(source, CopyTask)
        notes = super().load_pretrained(source)
        ours, theirs = self.state_dict(), source.state_dict()
        shared = [token for token in self.vocabulary.tokens if token in source.vocabulary.ids]
        new, old = (
            [*range(len(SPECIALS)), *(task.vocabulary.ids[token] for token in shared)]
            for task in (self, source)
        )
        for name in _TOKEN_ROWS:
            if ours[name].shape[1:] == theirs[name].shape[1:]:
                ours[name][new] = theirs[name][old].to(ours[name])
            else:
                notes.append(f"{name} is resized and starts afresh")
        if self.vocabulary.tokens != source.vocabulary.tokens:
            notes.append(
                f"the vocabulary is resized from {len(source.vocabulary):,} to "
                f"{len(self.vocabulary):,} tokens, of which {len(new):,} keep their weights"
            )
        return notes
