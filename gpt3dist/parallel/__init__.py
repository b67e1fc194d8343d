"""Who owns which heads, columns and rows, and the layers and collectives that follow from it."""
