mod activation;
mod batched;
mod dense;
mod grouped;
mod head;
mod mlp;
mod quantized;
