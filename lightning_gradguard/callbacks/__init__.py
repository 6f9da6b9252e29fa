"""The Lightning hooks, and what differs by precision and strategy."""
