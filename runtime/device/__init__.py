"""Finding and describing devices, and their memory."""
