"""All that moves a raw bound between the graph and the offset, behind one interface."""
