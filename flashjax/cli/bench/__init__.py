"""`flashjax bench` and `flashjax tune`."""
