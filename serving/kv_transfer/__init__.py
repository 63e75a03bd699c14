"""Prefill/decode disaggregation: the KV connector, and KV transfer between workers."""
