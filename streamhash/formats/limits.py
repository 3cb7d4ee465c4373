"""What a file may declare before it is refused."""

import psutil

MAX_COLUMNS = 200_000  # of a table
MAX_LINE_BYTES = 32 << 20
MAX_ARRAY_COLUMNS = 1 << 28
MAX_ROWS = 1 << 37
MAX_DEPTH = 32  # of groups or structs


def require_fits(size: float, name: str) -> None:
    """For formats that can only be read whole."""
    if size > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"{name} must be read whole, and declares {size / 1e9:,.1f} GB, more than the machine's "
            f"{memory / 1e9:.1f} GB. It is damaged, or needs a format that is read in place, such as Zarr."
        )
