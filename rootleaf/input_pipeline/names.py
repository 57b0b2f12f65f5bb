"""What the name of a file, a folder or a column says."""

import functools
import re
import unicodedata

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")

IMAGE_SUFFIXES = tuple(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .gif .bmp .tif .tiff .avif .heic .heif .hif "
    ".ppm .pgm .pbm .pnm .jp2 .tga".split()
)
TABLE_SUFFIXES = tuple(".csv .tsv .tab .txt .xlsx .xlsm .json .jsonl .ndjson .parquet".split())

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trn"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), VALIDATION),
    **dict.fromkeys(("eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing", "holdout"), TEST),
}
_AFTER_SPLIT = re.compile("(set|data|dataset|images|imgs|dir|folder|labels)$")  # as in testset
_MASK_WORDS = frozenset(
    "mask masks seg segs segmentation segmentations trimap trimaps annotation annotations "
    "gt truth groundtruth labels labelmaps depth thumbs thumbnails".split()
)
_CONTAINER_WORDS = frozenset(
    "image images img imgs photos pictures jpg jpeg jpegimages png data dataset files set "
    "part batch fold shard archive all raw original resized extra sample samples".split()
)
_UNLABELLED_WORDS = frozenset(
    "pred predict prediction predictions unlabeled unlabelled unsorted".split()
)


def class_name(text: str) -> str:
    """One spelling for a name, whichever way a file system composes its accents."""
    return unicodedata.normalize("NFC", text)


def words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", text))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def names_image(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


@functools.lru_cache(maxsize=1024)
def split_named(text: str) -> str:
    """Return the split that a name such as "seg_train" or "Valid" means, or ""."""
    stems = (_AFTER_SPLIT.sub("", word) for word in words(text))
    found = {_SPLIT_WORDS[stem] for stem in stems if stem in _SPLIT_WORDS}
    return found.pop() if len(found) == 1 else ""


def names_masks(text: str) -> bool:
    return not _MASK_WORDS.isdisjoint(words(text))


def names_container(text: str) -> bool:
    """Whether a folder's name, such as "images_part_2" or "test1", says nothing of a class."""
    found = set(words(text))
    return bool(found) and all(map(split_named, found - _CONTAINER_WORDS - _MASK_WORDS))


def names_unlabelled(text: str) -> bool:
    """Whether a folder's name, such as "seg_pred", says that its images have no labels."""
    found = set(words(text))
    rest = found - _UNLABELLED_WORDS
    return rest != found and not rest - _CONTAINER_WORDS - {"seg", "to", "single"}


def is_one_to_one(rows: set[tuple[str, ...]] | set[tuple[str, str]]) -> bool:
    """Whether the columns name the same things: each name goes with one in every other column."""
    return all(len(set(column)) == len(rows) for column in zip(*rows, strict=True))
