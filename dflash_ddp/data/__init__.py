"""From people's files to packed rows."""
