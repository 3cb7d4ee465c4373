"""What a file may declare before it is refused. The limits lie far beyond real data, and stop damaged files."""

import psutil

MAX_COLUMNS = 200_000  # of a table
MAX_CLASSES = 10_000  # each is a dense column of labels
MAX_LINE_BYTES = 32 << 20
MAX_ARRAY_COLUMNS = 1 << 28
MAX_ROWS = 1 << 37
MAX_DEPTH = 32  # of groups or structs


def require_fits(n_bytes: float, where: str) -> None:
    """Refuse an array that can only be read whole, if the machine could never hold it."""
    memory = psutil.virtual_memory().total
    if n_bytes > memory:
        raise ValueError(
            f"{where} must be read whole, and declares {n_bytes / 1e9:,.1f} GB, more than the machine's "
            f"{memory / 1e9:.1f} GB. It is damaged, or needs a format that is read in place, such as Zarr."
        )


def require_depth(name: str, where: str) -> None:
    """Refuse an array's name that has too many levels, as links that form a loop would give it."""
    if name.count("/") + name.count(".") > MAX_DEPTH:
        raise ValueError(f"{where} nests its arrays more than {MAX_DEPTH} deep.")
