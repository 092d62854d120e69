"""What Batchwell keeps in Redis beside Celery's results.

Each module opens with the keys that it owns, and no other code touches them. A URL's
`prefix` goes before every one.
"""
