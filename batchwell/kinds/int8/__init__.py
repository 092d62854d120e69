"""Rounds an encoder's dense layers to 8 bits, but for those that would move its answers."""
