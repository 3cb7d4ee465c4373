"""Open data files as one lazy data set."""

from collections.abc import Callable, Sequence

from streamhash.chunks.views import concatenated
from streamhash.formats.choosing import USUAL, Choice, Names, choose_arrays
from streamhash.formats.dataset import Contents, Dataset
from streamhash.formats.hierarchies import Arrays, hdf5_arrays, zarr_arrays
from streamhash.formats.matlab import mat_arrays
from streamhash.formats.numpy_files import npy_arrays, npz_arrays
from streamhash.formats.sources import Paths, Source, find_sources
from streamhash.storage.locations import Options

_ARRAYS: dict[str, Callable[[Source], Arrays]] = {
    "zarr": zarr_arrays,
    "hdf5": hdf5_arrays,
    "npy": npy_arrays,
    "npz": npz_arrays,
    "mat": mat_arrays,
}


def read(
    path: Paths,
    *,
    features: Names = None,
    labels: Names = None,
    ids: Names = None,
    storage_options: Options = None,
) -> Dataset:
    """Open a file, URL, folder, glob or list of files as one data set.

    `features`, `labels` and `ids` name arrays, where they do not have the usual names.
    """
    sources, choice = find_sources(path, storage_options), Choice(features, labels, ids)
    if _are_named_arrays(sources, choice):
        arrays = {name: reader for source in sources for name, reader in npy_arrays(source).items()}
        return choose_arrays(arrays, choice, str(path)).to_dataset()
    parts = [choose_arrays(_ARRAYS[source.format](source), choice, str(source)) for source in sources]
    return _joined(sources, parts).to_dataset()


def _are_named_arrays(sources: Sequence[Source], choice: Choice) -> bool:
    """Whether .npy files are the arrays of one data set, such as X.npy and y.npy, rather than parts of one."""
    stems = {source.stem.casefold() for source in sources}
    if any(source.format != "npy" for source in sources) or len(stems) < len(sources):
        return False
    return any(choice) or not stems.isdisjoint(name for usual in USUAL.values() for name in usual)


def _joined(sources: Sequence[Source], parts: Sequence[Contents]) -> Contents:
    def outline(part: Contents) -> list[str]:
        widths = [
            f"{reader.shape[1] if reader else 'no'} {role}"
            for role, reader in zip(part._fields, part[:2], strict=False)
        ]
        return [
            *widths,
            "no ids" if part.ids is None else "text ids" if part.ids.dtype == object else "integer ids",
        ]

    for source, part in zip(sources, parts, strict=True):
        for found, expected in zip(outline(part), outline(parts[0]), strict=True):
            if found != expected:
                raise ValueError(f"{source} has {found}, but {sources[0]} has {expected}.")
    return Contents._make(readers[0] and concatenated(readers) for readers in zip(*parts, strict=True))
