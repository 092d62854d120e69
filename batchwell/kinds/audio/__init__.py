"""Decodes recordings, cuts them into windows, and runs Whisper on those."""
