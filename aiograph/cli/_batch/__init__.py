"""Running the rows of a file through a graph."""
