"""The pipeline that turns a user's data files into a corpus of packed rows."""
