"""What a fitted model does with labelled rows: score, check, update and replay."""
