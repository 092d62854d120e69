"""How many rows make a chunk, unless the config says: from the rate that workers have measured."""

from batchwell.config.settings import DEFAULT_CHUNK_ROWS
from batchwell.data import batches, unsendable
from batchwell.data.batches import Batch
from batchwell.store.cluster import Cluster

MOST_ROWS = 2**15

_LEAST_ROWS = 16

# Long enough that a chunk's message costs little, and short enough to share out and to run again.
_CHUNK_S, _LONGEST_CHUNK_S = 0.25, 3.0
_CHUNK_BYTES = 2**22
_CHUNKS_PER_REPLICA = 4
_MANY_CHUNKS = 2048
_SAMPLED_ROWS = 16


def by_pace(cluster: Cluster, model: str) -> int:
    usual = cluster.chunk_rows.get(model, DEFAULT_CHUNK_ROWS)
    if usual != DEFAULT_CHUNK_ROWS or cluster.sets_chunk_rows(model):
        return usual
    # A chunk is prepared in one call, so a slow `prepare` limits its size too.
    pace = max([cluster.pace(model), *(each.prepare_s_per_row for each in cluster.serving(model))])
    least = min(DEFAULT_CHUNK_ROWS, max(_LEAST_ROWS, _LONGEST_CHUNK_S / pace))
    if slots := cluster.slots(model):
        # Such rows are slow and cost money. Small chunks show progress and are cheap to run again,
        # and a worker holds as many as fill its slots.
        least = min(least, max(_LEAST_ROWS, slots // 2))
    return int(min(max(least, _CHUNK_S / pace), MOST_ROWS))


def for_batch(cluster: Cluster, model: str, batch: Batch) -> int:
    """The rate was measured on other rows, so each replica still gets several chunks to balance."""
    paced, rows = by_pace(cluster, model), batches.count(batch)
    if cluster.slots(model) and not cluster.sets_chunk_rows(model):
        paced = max(paced, min(rows // _MANY_CHUNKS, DEFAULT_CHUNK_ROWS))
    if paced <= cluster.chunk_rows[model]:
        return paced
    if not (output_bytes := max((each.output_bytes for each in cluster.serving(model)), default=0)):
        return DEFAULT_CHUNK_ROWS
    sample = batches.take(batch, slice(None, None, rows // _SAMPLED_ROWS or 1))
    row_bytes = len(unsendable.encode(sample, True)) / batches.count(sample) + output_bytes
    shared_out = rows // (_CHUNKS_PER_REPLICA * cluster.replicas(model))
    return max(DEFAULT_CHUNK_ROWS, min(paced, shared_out, int(_CHUNK_BYTES / row_bytes)))
