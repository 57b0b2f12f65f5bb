import collections

import pytest
from helpers import dataset_of, picture, recipe, save
from hypothesis import given, settings
from hypothesis import strategies as st

from rootleaf import UserError
from rootleaf.input_pipeline.dataset import Scoring, load_dataset
from rootleaf.input_pipeline.splits import assign_splits, tie_together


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


@settings(derandomize=True)
@given(st.lists(st.sets(st.sampled_from("pqrstuv"), max_size=3), max_size=12))
def test_ties_join_exactly_the_connected_samples(ties):
    keys = tie_together([f"{i:02}" for i in range(len(ties))], ties)
    for i, key in enumerate(keys):
        reached = {i}
        for _ in ties:
            reached |= {j for j, own in enumerate(ties) if any(own & ties[k] for k in reached)}
        assert key == f"{min(reached):02}"


def write_copies(root):
    for i in range(20):
        save(root / "ab"[i % 2] / f"{i}.png", picture(i))
        save(root / "ab"[i % 2] / f"{i}.bmp", picture(i))
    return root


def test_copies_in_other_formats_stay_together(tmp_path):
    dataset = dataset_of(write_copies(tmp_path))
    assert len({(s.path.partition(".")[0], s.split) for s in dataset.samples}) == 20
    assert len(dataset.splits["validation"]) == 8


def test_copies_across_given_splits_and_other_runs_are_found_by_pixels(tmp_path):
    for seed, path in (0, "train/a/1.png"), (1, "train/b/1.png"), (1, "val/b/1.bmp"):
        save(tmp_path / path, picture(seed))
    dataset = dataset_of(tmp_path)
    assert dataset.leaks() == [("val/b/1.bmp", "train/b/1.png")]
    arrays = dataset_of(([picture(1), picture(2)], [0, 1]))
    assert [s.path for s in dataset.copies_of(arrays.samples, "validation")] == ["val/b/1.bmp"]


def write_subjects(root, subject_of, title="patient_id"):
    for i in range(40):
        save(root / f"{i}.png", picture(i))
    rows = "".join(f"{i}.png,{'ab'[i % 2]},{subject_of(i)}\n" for i in range(40))
    (root / "labels.csv").write_text(f"path,label,{title}\n{rows}")
    return root / "labels.csv"


@pytest.mark.parametrize(
    ("title", "subjects", "held_out"),
    [("Patient ID", 10, 8), ("lesion", 20, 8), ("subject", 2, 20)],
)
def test_a_subject_stays_on_one_side_even_with_several_labels(tmp_path, title, subjects, held_out):
    dataset = dataset_of(write_subjects(tmp_path, lambda i: i // 2 % subjects, title))
    assert len({(int(s.path[:-4]) // 2 % subjects, s.split) for s in dataset.samples}) == subjects
    assert len(dataset.splits["validation"]) == held_out


def test_subjects_that_allow_no_split_are_refused_but_unknown_ones_tie_nothing(tmp_path):
    with pytest.raises(UserError, match=r"columns\.subject"):
        dataset_of(write_subjects(tmp_path, lambda i: i % 2))
    assert len(dataset_of(write_subjects(tmp_path, lambda i: "NA")).splits["validation"]) == 8


def test_a_saved_split_is_followed_and_not_drawn_again(tmp_path):
    first = dataset_of(write_copies(tmp_path))
    # One that separates copies, and has no pixel digests.
    saved = [
        s._replace(split="train" if s.path.endswith("png") else "validation", pixel_digest="")
        for s in first.samples
    ]
    followed = load_dataset(tmp_path, recipe(), saved=saved)
    assert [s[:5] for s in followed.samples] == [s[:5] for s in saved]


def test_scoring_counts_what_it_leaves_out(tmp_path):
    run = dataset_of(write_copies(tmp_path / "own"))
    trained = next(s for s in run.samples if s.split == "train" and s.label == "a")
    save(tmp_path / "other/a/copy.tif", picture(int(trained.path[2:-4])))
    save(tmp_path / "other/a/new.png", picture(99))
    (tmp_path / "other/a/empty.png").touch()
    scoring = Scoring(run.classes, None, run.samples, ["test", "validation"])
    other = load_dataset(tmp_path / "other", recipe(), scoring)
    assert [other.samples[row].path for row in other.splits["test"]] == ["a/new.png"]
    assert other.left_out("test") == {"in the run's train split": 1, "skipped as unusable": 1}
