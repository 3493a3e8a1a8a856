"""Where the step runs: the mesh, several hosts, the table of chips, compiler flags, and the choices behind `auto`."""
