"""The engine. A superstep is a pure function (`step`); everything else here is the I/O around it."""
