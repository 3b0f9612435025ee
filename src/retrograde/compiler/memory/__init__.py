"""Where adjoints live, and how they are read and written."""
