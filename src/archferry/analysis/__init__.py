"""Reading and comparing results."""
