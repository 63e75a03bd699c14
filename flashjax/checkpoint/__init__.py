"""Reading and writing checkpoints, in DeepSeek's safetensors format and in Orbax's."""
