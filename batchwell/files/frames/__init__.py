"""Tables in memory as the ends of a job, with a module for each library."""
