"""The `flashjax` command."""
