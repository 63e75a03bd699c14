"""Converting, verifying, inspecting and synthesizing checkpoints, and planning their memory."""
