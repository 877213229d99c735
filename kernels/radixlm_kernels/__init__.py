"""FlashInfer calls and Triton kernels, each with a torch reference. Private to radixlm."""
