"""The tables that come with a folder of images."""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from rootleaf.errors import UserError, some
from rootleaf.input_pipeline.listing import TEST, TRAIN, Options, Sample
from rootleaf.input_pipeline.names import class_name, is_one_to_one, names_image, split_named, words
from rootleaf.input_pipeline.sources.manifest import list_tables, read_manifest
from rootleaf.input_pipeline.sources.walking import Folder
from rootleaf.input_pipeline.tables.formats import TOP_ROWS
from rootleaf.input_pipeline.tables.table import Table

_MOST_TABLES = 50  # more than this in a folder, or one in so many classes, describe single images
_TABLE_WORDS = {"split", "splits", "label", "labels", "metadata"}  # in a file's name


def _stem(path: str) -> str:
    name = class_name(path.replace("\\", "/").rpartition("/")[2]).casefold()
    return name.rpartition(".")[0] if names_image(name) else name


def all_tables(folder: Folder) -> Iterator[str]:
    yield from folder.tables
    for child in folder.imageless_children:
        yield from all_tables(child)


def _candidates(folder: Folder, classes: Collection[Folder]) -> Iterator[str]:
    if folder in classes and len(classes) > _MOST_TABLES:
        return
    if len(folder.tables) <= _MOST_TABLES:
        yield from folder.tables
    if folder not in classes:
        for child in (*folder.children, *folder.imageless_children):
            yield from _candidates(child, classes)


def _tables_listing(tables: Sequence[Table], images: Iterable[str]) -> list[Table]:
    """Return the tables with a column that mostly holds the names of `images`."""
    stems = set(map(_stem, images)) if tables else set()

    def holds_names(cells: list[str]) -> bool:
        found = [cell for cell in cells if _stem(cell) in stems]
        return 2 * len(found) >= len(cells) or any(map(names_image, found))

    return [t for t in tables if any(holds_names(t.column(i)) for i in range(t.width))]


def _find_tables(
    root: Path, tree: Folder, classes: Collection[Folder], options: Options
) -> tuple[list[Table], list[str]]:
    """Return the first rows of each table that lists the images, and is not a set of answers.

    Also return the files that might be such tables, but were not or could not be read.
    """
    tables, unread = [], []
    for name in _candidates(tree, classes):
        suffix = Path(name).suffix.lower()
        if suffix == ".json":  # most are annotations of other kinds, and large
            unread.append(name)
            continue
        try:
            table = read_manifest(root / name, options, TOP_ROWS)
        except UserError as error:
            if suffix == ".txt":
                continue  # a README, say
            if not classes or split_named(name) or _TABLE_WORDS & set(words(name)):
                hint = f"To leave it unread, add --config.ignore='{Path(name).name}'."
                raise UserError(f"{error} {hint}") from error
            unread.append(name)
            continue
        is_ours = table.titles[:2] == ["path", "rank"]  # from `rootleaf predict`
        if not is_ours and "submission" not in words(name):
            tables.append(table)
    return _tables_listing(tables, tree.all_images()), unread


def _has_a_say(table: Table) -> bool:
    """Whether a table plainly gives labels, splits or subjects, and not just credits or boxes."""
    has_flags = any(split_named(title) for title in table.titles)
    return bool(
        split_named(table.path.stem) or table.named("label", "split", "subject") or has_flags
    )


def _without_placeholders(samples: list[Sample], before: Sequence[Sample]) -> list[Sample]:
    """A table that gives every test image one and the same label is a form to fill in."""
    tests = [
        s.label for s, old in zip(samples, before, strict=True) if s.split == TEST and not old.label
    ]
    if len(set(tests)) == 1 and len(tests) > len({sample.label for sample in samples}):
        return [sample._replace(label="") if sample.split == TEST else sample for sample in samples]
    return samples


def _merge(
    root: Path, tables: Sequence[Table], images: Sequence[Sample], options: Options
) -> tuple[list[Sample], dict[str, str], str]:
    """Give `images` what the tables say of them. Return them, any groups, and the reading.

    An image keeps the label of its class folder, which the tables must agree with.
    """
    folder_labels = {image.name: image.label for image in images if image.label}
    listing = list_tables([table.path for table in tables], root, options, folder_labels)
    names = some(table.path.relative_to(root).as_posix() for table in tables)
    listed: dict[str, Sample] = {}
    for sample in listing.samples:
        if listed.setdefault(sample.name, sample) is not sample:
            raise UserError(f"{sample.name} is listed for two splits, in {names}.")

    pairs = {(s.label, listed[s.name].label) for s in images if s.label and s.name in listed}
    if not is_one_to_one(pairs):
        raise UserError(
            f"The labels in {names} differ from the class folders of {root}. "
            "To go by the table, give it as --data, or name its column with --config.columns.label."
        )
    folder_of = {in_table: in_folder for in_folder, in_table in pairs}
    gives_splits = any(sample.split for sample in listing.samples)

    samples = []
    for image in images:
        if row := listed.get(image.name):
            label = image.label or folder_of.get(row.label, row.label)
            split = (row.split or image.split) if image.split in ("", TRAIN) else image.split
            image = Sample(image.name, label, split, row.stamp, row.subjects)
        elif gives_splits and not image.split:
            image = image._replace(label="")  # nothing says which split it is in
        samples.append(image)
    return _without_placeholders(samples, images), listing.groups, listing.reading


def _without_doubtful_labels(images: Sequence[Sample], known: Collection[str]) -> list[Sample]:
    """A split's only folder, such as val/photos, is no class unless training has it too."""
    labels = collections.defaultdict(set)
    for image in images:
        labels[image.split].add(image.label)
    classes = {label for own in labels.values() if len(own) > 1 for label in own}.union(known)
    return [image if image.label in classes else image._replace(label="") for image in images]


def _not_read(names: list[str]) -> str:
    return f"Not read: {some(names, 3)}." if names else ""


def add_tables(
    root: Path, tree: Folder, images: list[Sample], classes: set[Folder], options: Options
) -> tuple[list[Sample], dict[str, str], str]:
    """Read the tables that give what the folders do not, and name those that are left unread."""
    tables, unread = _find_tables(root, tree, classes, options)
    is_asked = bool(options.columns or options.image_folder)
    if not tables:
        if is_asked and not options.is_inherited:
            raise UserError(f"columns and image_folder are for a table, but {root} has none.")
        return images, {}, _not_read(unread)

    if "label" in options.columns:
        open_images = [image._replace(label="") for image in images]
    else:
        open_images = _without_doubtful_labels(images, options.known_classes)
    needed = _tables_listing(tables, (image.name for image in open_images if not image.label))
    used = [table for table in tables if is_asked or table in needed or _has_a_say(table)]
    groups: dict[str, str] = {}
    reading = ""
    try:
        if used:
            images, groups, reading = _merge(root, used, open_images, options)
    except UserError as error:
        # For a stored run, folders named after its classes leave no doubt.
        if needed or not {image.label for image in images} - {""} <= options.known_classes:
            hint = f"To leave a table unread, add, say, --config.ignore='{used[-1].path.name}'."
            raise UserError(f"{error} {hint}") from error
        used = []
    unread += [table.path.relative_to(root).as_posix() for table in tables if table not in used]
    return images, groups, reading + _not_read(unread)
