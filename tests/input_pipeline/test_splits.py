import collections

import pytest
from helpers import recipe
from hypothesis import given, settings
from hypothesis import strategies as st

from rootleaf.input_pipeline.splits import assign_splits


def split(counts, name="tiny", seed=0, **overrides):
    """`counts` maps (given split, label) to a number of distinct images."""
    given, labels = zip(*collections.Counter(counts).elements(), strict=True)
    digests = [str(i) for i in range(len(labels))]
    return assign_splits(given, labels, digests, recipe(name, **overrides).split, seed), labels


CONFIG = recipe().split


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 30).map(str)), min_size=1),
    st.randoms(),
)
def test_classes_stay_in_training_copies_stay_together_and_order_is_irrelevant(samples, random):
    def assigned(samples):
        labels, digests = zip(*samples, strict=True)
        splits = assign_splits([""] * len(samples), labels, digests, CONFIG, 0)
        return sorted(zip(splits, labels, digests, strict=True))

    result = assigned(samples)
    assert {label for s, label, _ in result if s == "train"} == {label for label, _ in samples}
    assert len({(s, digest) for s, _, digest in result}) == len({digest for _, digest in samples})
    assert assigned(random.sample(samples, len(samples))) == result


def test_the_split_is_stratified_and_seeded():
    counts = {("", "a"): 100, ("", "b"): 10}
    splits, labels = split(counts)
    found = collections.Counter(zip(splits, labels, strict=True))
    assert (found["validation", "a"], found["validation", "b"]) == (20, 2)
    assert split(counts)[0] == splits != split(counts, seed=1)[0]


def test_a_given_test_split_is_kept_and_validation_is_carved_out_only_on_request():
    counts = {("train", "a"): 50, ("train", "b"): 50, ("test", "a"): 7}
    assert collections.Counter(split(counts)[0]) == {"train": 100, "test": 7}
    carved = split(counts, split={"validation_fraction": 0.1})[0]
    assert collections.Counter(carved) == {"train": 90, "validation": 10, "test": 7}


@pytest.mark.parametrize(
    ("name", "per_class"),
    [
        (
            "resvgg16",
            {"train": [2191, 2271, 2404, 2512, 2274, 2382], "test": [437, 474, 553, 525, 510, 501]},
        ),
        ("resvgg16_flowers", {"": [633, 898, 641, 699, 799]}),
        ("resvgg16_pets", {"train": [12_499, 12_499]}),
    ],
)
def test_a_papers_sizes_apply_to_its_data_only(name, per_class):
    paper = recipe(name).split
    counts = {
        (given, label): count
        for given, sizes in per_class.items()
        for label, count in zip(paper.paper_classes, sizes, strict=True)
    }
    found = collections.Counter(split(counts, name)[0])
    assert (found["train"], found["validation"], found["test"]) == paper.paper_sizes
    sample = {key: count // 10 for key, count in counts.items()}
    assert split(sample, name) == split(sample)
