"""Scores of generated text: counts for each example, then the figures of a whole split."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import numpy as np

from scatterzoo.core.task import Result, mean_of
from scatterzoo.data.text.tokens import Vocabulary, tokenize

_ROUGE = ("rouge1", "rouge2", "rougeL")


def score(
    prediction: str,
    references: Sequence[str],
    *,
    metrics: Collection[str],
    unit: str,
    vocabulary: Vocabulary,
    lowercase_bleu: bool,
) -> Result:
    """One example's result. `metrics` may ask for ``bleu`` and ``rouge`` besides exact match."""
    tokens, truths = tokenize(prediction, unit), [tokenize(text, unit) for text in references]
    unknown = Counter(token for token in truths[0] if token not in vocabulary.ids)
    result: Result = {
        "exact_match": int(tokens in truths),
        "_unknown": [(unknown & Counter(tokens)).total(), unknown.total()],
    }
    if "bleu" in metrics:
        bleu = _bleu(unit, lowercase_bleu).corpus_score([prediction], [[r] for r in references])
        result["_bleu"] = [*bleu.counts, *bleu.totals, bleu.sys_len, bleu.ref_len]
    if "rouge" in metrics:
        best = _rouge(unit).score_multi(references, prediction)
        result |= {name: 100 * best[name].fmeasure for name in _ROUGE}
    return result


def summarize(results: Sequence[Result]) -> dict[str, float]:
    """Exact match and the unknown words' accuracy run from 0 to 1, BLEU and ROUGE to 100."""
    first = results[0]
    figures = mean_of(results, "exact_match", *(name for name in _ROUGE if name in first))
    if "group" in first:
        groups = defaultdict(list)
        for result in results:
            groups[result["group"]].append(result["exact_match"])
        figures |= {f"exact_match_{g}": sum(x) / len(x) for g, x in sorted(groups.items())}
    if "_bleu" in first:
        from sacrebleu import BLEU

        *grams, length, reference_length = np.sum([r["_bleu"] for r in results], axis=0).tolist()
        bleu = BLEU.compute_bleu(grams[:4], grams[4:], length, reference_length, "exp")
        figures["bleu"] = bleu.score
    for name, key in (("unknown_accuracy", "_unknown"), ("loss", "_loss")):
        if total := sum(result[key][1] for result in results):
            figures[name] = sum(result[key][0] for result in results) / total
    return figures


@cache
def _bleu(unit: str, lowercase: bool) -> Any:
    from sacrebleu import BLEU

    return BLEU(lowercase=lowercase, tokenize="13a" if unit == "word" else "char", force=True)


@cache
def _rouge(unit: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(_ROUGE, tokenizer=_AnyScript(unit))


class _AnyScript:
    """Takes the place of rouge-score's tokeniser, which keeps nothing but a-z and 0-9."""

    def __init__(self, unit: str) -> None:
        self.unit = unit

    def tokenize(self, text: str) -> list[str]:
        return [t for t in tokenize(text.lower(), self.unit) if any(c.isalnum() for c in t)]
