"""The paged KV cache: its layout on the device, its page pools, and offloading."""
