"""The inside of a predictor process. It knows rows and a socket, and nothing of Celery or Redis."""
