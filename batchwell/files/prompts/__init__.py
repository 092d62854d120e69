"""What a user asks of a language model for each row: the prompt, and the form of the answer."""
