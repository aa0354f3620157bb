"""The routes by which an attempt is run: one call, a stream of blocks, or tiles of rows."""
