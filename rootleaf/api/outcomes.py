"""What training and evaluation both say: about faults, leaks and the report."""

import contextlib
import dataclasses
import errno
from collections.abc import Iterable, Iterator

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.input_pipeline.saved_split import Placed
from rootleaf.runs.run_folder import RunFolder
from rootleaf.runtime import devices
from rootleaf.training.evaluation import Evaluation

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


@contextlib.contextmanager
def explaining_faults(folder: RunFolder, memory_remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        raise UserError(f"Out of memory: {cause}\n{memory_remedy}") from error
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        raise UserError(
            f"{error.strerror}: {error.filename or folder.path}\n"
            "Any checkpoint is intact. Repeat the command once that is mended."
        ) from error


def warn_if_trained_on(run: RunFolder | None, dataset: Dataset, *splits: str) -> None:
    """Warn of the images in `splits` that trained `run`, or any run that it began from."""
    visited = set()
    while run and run.path.resolve() not in visited:
        visited.add(run.path.resolve())
        trained_on = (sample for sample in run.read_split() if sample.split == TRAIN)
        if seen := dataset.copies_of(trained_on, *splits):
            console.warn(f"{run.path} was trained on {len(seen):,} of the images being scored.")
        run = run.read().parent_run()


def with_leaks(score: Evaluation, dataset: Dataset, split_of_run: Iterable[Placed]) -> Evaluation:
    """Count the scored images that the run trained on, so that the score carries the fact."""
    if score.split == TRAIN:
        return score
    copies = dataset.copies_of((s for s in split_of_run if s.split == TRAIN), score.split)
    return dataclasses.replace(score, trained_on=len(copies) or None)


def report(
    folder: RunFolder, dataset: Dataset, evaluation: Evaluation | None, limit_gb: float | None
) -> None:
    from rootleaf.reports.run_report import write_report  # Matplotlib is slow to import

    try:
        write_report(folder, dataset, evaluation, limit_gb)
    except (OSError, UserError) as error:  # the run and its score are safe, and matter more
        console.warn(f"Could not write {folder.report}: {error}")
