"""The loop, the scheduler and the KV bookkeeping. Host data only: nothing here imports torch."""
