//! Rank discovery, the mesh and process groups of primus-rt.
