"""One module an op: its declaration, checks, function and nn.Module. No kernels."""
