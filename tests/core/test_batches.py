"""Which examples make each batch."""

import numpy as np
import pytest
import torch

from scatterzoo.core.batches import TrainingBatches, evaluation_batches
from scatterzoo.core.data import Data
from scatterzoo.core.errors import UserError


class Numbers(Data):
    def __init__(self, *, count: int, ragged: bool = False, batch_size: int = 8):
        super().__init__(
            seed=0, batch_size=batch_size, eval_batch_size=7, data_dir=".", cache_dir="."
        )
        self.count, self.ragged = count, ragged

    def size(self, split):
        return self.count

    def lengths(self, split):
        return np.arange(self.count) % 50 if self.ragged else None

    def batch(self, split, ids, generator):
        return ids, torch.rand(len(ids), generator=generator).tolist()


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("count", [3, 8, 101, 600])
def test_an_epoch_deals_out_each_example_once(count, ranks, ragged):
    data = Numbers(count=count, ragged=ragged)
    loaders = [TrainingBatches(data, 0, rank, ranks) for rank in range(ranks)]
    steps = loaders[0].per_epoch
    batches = [loader.ids(step) for loader in loaders for step in range(steps, 2 * steps)]
    assert sorted(i for ids in batches for i in ids) == list(range(count))
    assert all(1 <= len(ids) <= 8 for ids in batches)


def test_a_batch_depends_on_seed_step_and_rank_alone():
    data = Numbers(count=20)
    loader = TrainingBatches(data, 0)
    in_order = [loader[step] for step in range(9)]
    assert [TrainingBatches(data, 0)[step] for step in range(9)] == in_order
    others = [TrainingBatches(data, 1)[0], TrainingBatches(data, 0, 1, 2)[0]]
    assert len({noise[0] for _, noise in in_order + others}) == 11
    assert in_order[0][0] != in_order[3][0]


def test_batching_by_length_leaves_little_padding():
    loader = TrainingBatches(Numbers(count=2000, ragged=True), 0)
    lengths = [np.array(loader.ids(step)) % 50 for step in range(loader.per_epoch)]
    assert sum(len(x) * x.max() for x in lengths) < 1.1 * sum(x.sum() for x in lengths)


def test_evaluation_is_the_same_on_any_number_of_ranks():
    data = Numbers(count=101, ragged=True)
    alone = sorted(evaluation_batches(data, "test"))
    assert sorted(i for ids, _ in alone for i in ids) == list(range(101))
    for ranks in (2, 3, 20):
        shares = [b for rank in range(ranks) for b in evaluation_batches(data, "test", rank, ranks)]
        assert sorted(shares) == alone


def test_an_empty_split_is_named():
    with pytest.raises(UserError, match="val split has no examples"):
        next(evaluation_batches(Numbers(count=0), "val"))
