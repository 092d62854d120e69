"""What HTTP requests and the lines of a batch share: their bodies, answers and errors."""
