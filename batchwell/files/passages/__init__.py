"""Long documents: cutting them into passages that the model takes whole, and pooling those."""
