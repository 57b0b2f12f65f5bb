"""Any labelled image data set in tensorflow-datasets, which is imported only when it is needed."""

import contextlib
import importlib
import re
from collections.abc import Iterator

from rootleaf import console
from rootleaf.errors import UserError
from rootleaf.input_pipeline.listing import Listing
from rootleaf.input_pipeline.sources import tfds_cache, tfds_catalog


@contextlib.contextmanager
def _using_tfds(name: str) -> Iterator[None]:
    """Import tfds, and turn its failures into messages."""
    with console.quiet_absl():  # it even warns that a new folder is empty
        try:
            # The package itself hides a failure to import this, and is then an empty module.
            importlib.import_module("tensorflow_datasets.public_api")
        except Exception as error:
            raise UserError(
                f"tensorflow-datasets does not import: {error}\nThe usual cause is an old "
                "protobuf. Run: pip install --upgrade protobuf tensorflow-datasets"
            ) from error
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # builders are other people's code, and raise what they like
            if isinstance(error, ImportError) and re.search(r"tensorflow(?![-_])", str(error)):
                raise UserError(
                    f"tfds:{name} needs TensorFlow. In the clone, run: pip install '.[tensorflow]'"
                ) from error
            raise UserError(f"tfds could not provide {name}: {error}") from error


def _list_papers_set(name: str) -> Listing:
    folder = tfds_catalog.find_prepared(name)
    if folder and (cached := tfds_cache.load_arrays(folder)):
        return cached
    with _using_tfds(name):
        from rootleaf.input_pipeline.sources.tfds_reading import read_folder

        if folder is None:
            from rootleaf.input_pipeline.sources.tfds_prepare import prepare_ours

            folder = prepare_ours(name)
        listing = read_folder(name, folder)
    if listing.pixels is not None:
        tfds_cache.save_arrays(folder, listing)
    return listing


def list_tfds(name: str) -> Listing:
    if name in tfds_catalog.ARCHIVES:
        return _list_papers_set(name)
    with _using_tfds(name):
        from rootleaf.input_pipeline.sources.tfds_prepare import stock_builder
        from rootleaf.input_pipeline.sources.tfds_reading import read_listing

        return read_listing(name, stock_builder(name))
