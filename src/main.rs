//! The `primus-rt` binary.

fn main() {}
