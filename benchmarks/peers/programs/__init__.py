"""What runs in the peers' environment. Nothing here imports Batchwell."""
