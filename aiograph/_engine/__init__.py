"""Running a graph: the waiting, calling and storing around the pure functions of `aiograph._core`."""
