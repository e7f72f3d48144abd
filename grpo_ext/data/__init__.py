"""Loading and preprocessing of problems from generators, local files and the Hub."""
