//! Devices, tensors and fused ops of primus-rt.
