"""Reading the launch line of `flashjax serve`, which may have been written for vLLM."""
