//! The command line of primus-rt.
