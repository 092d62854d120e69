"""File jobs: a data set goes through a model a window at a time, and a stopped job resumes."""
