//! NCCL, loaded at run time.
