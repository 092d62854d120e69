"""A file of OpenAI's batch requests as a job's input, and its results as the output."""
