"""One module an op, by family: its declaration, checks, function and nn.Module. No kernels."""
