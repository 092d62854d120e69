"""Rotary positions whose frequencies follow the longest row in a batch, and so a neighbour."""

from typing import Any


def steady_length(config: Any) -> int | None:
    """A longer row changes the frequencies for its whole batch. None if no row does."""
    config = config.get_text_config()  # A model that also sees images nests it.
    ropes = getattr(config, "rope_parameters", None) or {}
    lengths = []
    for rope in [ropes] if "rope_type" in ropes else ropes.values():  # Or one for each layer type.
        how = rope.get("rope_type") if isinstance(rope, dict) else None
        if how == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
        elif how == "dynamic":
            lengths.append(config.max_position_embeddings)
    return min(lengths, default=None)
