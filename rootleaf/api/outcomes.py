"""What training and evaluation both say: about faults, leaks and the report."""

import contextlib
import errno
from collections.abc import Iterator

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.dataset import Dataset
from rootleaf.input_pipeline.listing import TRAIN
from rootleaf.runs.run_folder import RunFolder
from rootleaf.training.evaluation import Evaluation

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


@contextlib.contextmanager
def explaining_faults(folder: RunFolder, memory_remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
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


def warn_if_trained_on(run: RunFolder, dataset: Dataset, *splits: str) -> None:
    trained_on = {sample.digest for sample in run.read_split() if sample.split == TRAIN}
    if seen := sum(s.split in splits and s.digest in trained_on for s in dataset.samples):
        console.warn(f"{run.path} was trained on {seen:,} of the images that are being scored.")


def report(
    folder: RunFolder, dataset: Dataset, evaluation: Evaluation | None, limit_gb: float | None
) -> None:
    from rootleaf.reports.run_report import write_report  # Matplotlib is slow to import

    try:
        write_report(folder, dataset, evaluation, limit_gb)
    except (OSError, UserError) as error:  # the run and its score are safe, and matter more
        console.warn(f"Could not write {folder.report}: {error}")
