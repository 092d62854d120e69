"""An encoder's layers as a few kernels in C, compiled for the processor that runs them."""
