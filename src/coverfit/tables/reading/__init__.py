"""Files as people save them: bytes to rows, rows to a table of cells, cells to typed columns."""
