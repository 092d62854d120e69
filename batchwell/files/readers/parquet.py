"""Parquet, a page at a time however large its row groups are."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from batchwell.files.readers.file import PIECE_BYTES, PIECE_ROWS, File


def read(file: File) -> Iterator[pa.Table]:
    parquet = pq.ParquetFile(file.seekable, buffer_size=PIECE_BYTES // 8, pre_buffer=False)
    file.rows = parquet.metadata.num_rows
    # pandas' own notes would describe columns that may not be kept.
    schema = parquet.schema_arrow.remove_metadata()
    yield schema.empty_table()
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = min(PIECE_ROWS, group.num_rows * PIECE_BYTES // max(group.total_byte_size, 1))
        for batch in parquet.iter_batches(max(rows, 1), [index], use_threads=False):
            yield pa.table(batch.columns, schema)
