"""`radixlm bench`: the reference workloads, beside the limit of the device."""
