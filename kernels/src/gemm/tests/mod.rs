mod activation;
mod batched;
mod dense;
mod fp8_head;
mod grouped;
mod head;
mod mlp;
mod quantized;
