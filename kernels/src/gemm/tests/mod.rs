mod activation;
mod dense;
mod grouped;
mod head;
mod mlp;
mod quantized;
