"""What makes a Celery worker a GPU worker. Nothing here is public but the command's behaviour."""
