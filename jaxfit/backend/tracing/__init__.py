"""Users' functions as programs that can be compared, so that compiled code is safe to reuse."""
