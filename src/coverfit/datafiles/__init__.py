"""Files as people save them, to frames and back."""
