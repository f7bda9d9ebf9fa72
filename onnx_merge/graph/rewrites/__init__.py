"""Exact rewrites, which change the form of a net and not what it computes.

Some bring a net into the forms that the layers and the tracer understand, and export undoes them where it can:

- on loading, `fusion` splits fused ops, and `functions` inlines local functions;
- before tracing come the steps that `canonical.STEPS` lists, and last `recurrence` splits recurrent ops.

Others serve one purpose: `lift` for gradients and old opsets, and
`affine`, `attention`, `gemm` and `skip_norm` for int8.
"""
