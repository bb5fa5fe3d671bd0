//! The config, trainer, checkpoints and metrics of primus-rt.
