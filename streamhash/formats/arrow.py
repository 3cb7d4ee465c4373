"""Arrow columns as NumPy rows."""

from typing import Any

import numpy as np
import pyarrow as pa


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _as_rows(column: Any, target: pa.DataType) -> np.ndarray:
    values = column.flatten() if is_list(column.type) else column
    return values.cast(target, safe=False).to_numpy(zero_copy_only=False).reshape(len(column), -1)


def to_matrix(table: pa.Table, dtype: np.dtype) -> np.ndarray:
    """Nulls become NaN. A column of lists, all of one length, gives several columns."""
    if not table.num_columns or not table.num_rows:
        return np.empty((table.num_rows, table.num_columns), dtype)
    target, parts = pa.from_numpy_dtype(dtype), []
    if all(kind == target for kind in table.schema.types):
        matrix, start = np.empty(table.shape, dtype), 0
        for batch in table.to_batches(max(256, 2**16 // table.num_columns)):  # a batch stays in cache
            matrix[start : start + len(batch)] = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
            start += len(batch)
        return matrix
    for batch in filter(len, table.to_batches()):
        columns = [_as_rows(column, target) for column in batch.columns]
        parts.append(columns[0] if len(columns) == 1 else np.hstack(columns))
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
