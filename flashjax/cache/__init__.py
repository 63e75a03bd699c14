"""The paged cache: its layout on the device, and the allocator of its pages."""
