"""What Batchwell keeps in Redis beside Celery's queues and results.

Each module opens with the keys that it owns, and no other code touches them.
"""
