"""What the `chat` kind is made of: its parameters, its answers, and where its model runs."""
