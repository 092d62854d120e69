"""`batchwell serve`: HTTP and gRPC in front of `Client`. It keeps nothing that it could lose."""
