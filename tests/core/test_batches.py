"""Which examples make each batch."""

import numpy as np
import pytest
import torch

from scatterzoo.core import batches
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


@pytest.fixture
def as_rank(monkeypatch):
    return lambda rank, ranks: monkeypatch.setattr(batches, "ranks", lambda: (rank, ranks))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("count", [3, 8, 101, 600])
def test_an_epoch_deals_out_each_example_once(count, ranks, ragged, as_rank):
    dealt = []
    for rank in range(ranks):
        as_rank(rank, ranks)
        loader = Numbers(count=count, ragged=ragged).train_dataloader()
        dealt += (own := [ids for ids, _ in loader])
        assert len(own) == len(loader)
    assert sorted(i for ids in dealt for i in ids) == list(range(count))
    assert all(1 <= len(ids) <= 8 for ids in dealt)


def test_a_batch_depends_on_seed_step_and_rank_alone(as_rank):
    data, loader = Numbers(count=20), Numbers(count=20).train_dataloader()
    in_order = [batch for _ in range(3) for batch in loader]
    assert [batch for _ in range(3) for batch in data.train_dataloader()] == in_order
    loader.sampler.set_epoch(1)
    assert list(loader) == in_order[3:6]
    (other := Numbers(count=20)).configure_loader(seed=1)
    others = [next(iter(other.train_dataloader()))]
    as_rank(1, 2)
    others.append(next(iter(Numbers(count=20).train_dataloader())))
    assert len({noise[0] for _, noise in in_order + others}) == 11
    assert in_order[0][0] != in_order[3][0]


def test_batching_by_length_leaves_little_padding():
    lengths = [np.array(ids) % 50 for ids, _ in Numbers(count=2000, ragged=True).train_dataloader()]
    assert sum(len(x) * x.max() for x in lengths) < 1.1 * sum(x.sum() for x in lengths)


@pytest.mark.parametrize("ranks", [1, 2, 4, 20])
def test_evaluation_is_the_same_on_any_number_of_ranks(ranks, as_rank):
    loader = Numbers(count=101, ragged=True).test_dataloader()
    alone = loader.sampler.in_order([list(zip(*batch, strict=True)) for batch in loader])
    assert [i for i, _ in alone] == list(range(101))
    shares = []
    for rank in range(ranks):
        as_rank(rank, ranks)
        shares.append([list(zip(*batch, strict=True)) for batch in loader])
    dealt = [batch for turn in zip(*shares, strict=True) for batch in turn]
    assert loader.sampler.in_order(dealt) == alone


def test_predictions_come_in_the_order_of_the_examples():
    loader = Numbers(count=101, ragged=True).predict_dataloader()
    assert [i for ids, _ in loader for i in ids] == list(range(101))


def test_loaders_leave_the_random_state_alone():
    data, before = Numbers(count=20), torch.get_rng_state()
    assert len([*data.train_dataloader(), *data.val_dataloader()]) == 6
    assert torch.equal(torch.get_rng_state(), before)


def test_an_empty_split_is_named():
    with pytest.raises(UserError, match="val split has no examples"):
        Numbers(count=0).val_dataloader()
