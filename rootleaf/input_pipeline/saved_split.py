"""The split that a run saves, and following it when the run is continued or scored."""

from collections.abc import Sequence
from typing import NamedTuple

from rootleaf.input_pipeline.groups import Taxonomy
from rootleaf.input_pipeline.listing import TEST, TRAIN, VALIDATION, Listing


class Placed(NamedTuple):
    """One line of a run's saved split."""

    path: str
    label: str
    split: str
    given_split: str
    digest: str  # of the file's bytes: the image's identity, and its place in the order
    pixel_digest: str = ""  # of the decoded pixels; empty if the same as `digest`, or not recorded

    @property
    def content(self) -> str:
        """What copies of one image share, whatever their files' tags and formats."""
        return self.pixel_digest or self.digest


class Scoring(NamedTuple):
    """What it takes to load data for a trained run, rather than for training."""

    classes: list[str]
    taxonomy: Taxonomy | None
    saved: Sequence[Placed]
    splits: Sequence[str]  # the first of these that exists will be scored
    inherits_fields: bool = True  # those that say how to read it are the run's, and may not fit


def follow_saved(samples: Sequence[Placed], saved: Sequence[Placed], scoring: bool) -> list[str]:
    """Put known images and their copies where the run had them. For a score, hold out new ones."""
    by_path = {(s.digest, s.path): s.split for s in saved if not s.given_split}
    by_digest = {(s.content, s.given_split): s.split for s in saved}
    by_digest |= {(s.digest, s.given_split): s.split for s in saved}
    splits = [
        by_path.get((s.digest, s.path))
        or by_digest.get((s.digest, s.given_split))
        or by_digest.get((s.content, s.given_split), s.given_split)
        for s in samples
    ]
    held_out = VALIDATION if VALIDATION in splits and TEST not in splits else TEST
    return [split or (held_out if scoring else TRAIN) for split in splits]


def needed_for(scoring: Scoring, listing: Listing) -> Listing:
    """Leave out the source's other splits, so that scoring does not decode the training images."""
    drawn = {sample.path for sample in scoring.saved if not sample.given_split}
    given = {"" if sample.name in drawn else sample.split for sample in listing.samples}
    for split in scoring.splits:
        origins = given & {split, "", *(s.given_split for s in scoring.saved if s.split == split)}
        if origins:
            samples = enumerate(listing.samples)
            return listing.subset([i for i, s in samples if s.split in origins or s.name in drawn])
    return listing
