from scatterzoo.core.supervised import Datasets


def test_only_held_out_splits_get_a_note():
    examples = [(float(n), 0) for n in range(2000)]
    data = Datasets(train=examples, val=examples[:5], test_share=0.25)
    assert [data.size(split) for split in ("train", "val", "test")] == [1500, 5, 500]
    assert data.notes() == [
        "With no data.test, 500 of the 2,000 training examples are held out in its place."
    ]
