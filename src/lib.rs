//! primus-rt as a library.
