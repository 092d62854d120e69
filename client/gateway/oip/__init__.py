"""The Open Inference Protocol (KServe v2), with the parts of Triton's that its clients use."""
