"""Decides what each step computes, and keeps the books of the KV pool. Nothing here imports torch.

To follow a request, read in this order:

- `loop`: calls the scheduler and the device in turn; `step` is what passes between the two.
- `request`: what is known about one job, and `roster`: whether it waits, runs or leaves.
- `scheduler`: plans a step, with `step_builder`, `admission` (`waiting`), `drafts` (`speculation`).
- `commit`: turns a step's results into updates for the frontend.
- `kv_cache`: who owns each slot, with `radix_tree`, `leases` and `sharing`.

The rest serves only some models and settings:

- `windows` and `states` are second pools, which keep what `resume_points` foresees a use for.
- `host_tier` is a second cache, with `host_cache`, `stores` and `loads`.
- `image_pool`, `image_keys` and `image_spans` are for images, and `adapters` for LoRA.
"""
