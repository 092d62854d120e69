"""OpenAI's Files and Batches, in a folder that gateways share, and what drives a batch."""
