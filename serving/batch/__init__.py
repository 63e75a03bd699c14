"""`flashjax batch`, which answers a file in OpenAI's batch format."""
