//! The tape, blocks, sharded parameters and model families of primus-rt.
