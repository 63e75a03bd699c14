"""Programs that use flashjax."""
