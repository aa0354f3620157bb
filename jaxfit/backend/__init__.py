"""All that touches the internals of JAX and XLA: tracing, compiling, caches and devices."""
