"""Other libraries' arrays, seen as memory."""
