"""The settings: the schema of the command line, the trainers' config class, and one table of field metadata."""
