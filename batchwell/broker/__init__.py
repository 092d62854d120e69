"""The caller's side of Celery: sending work, choosing its queue, and waiting for its result."""
