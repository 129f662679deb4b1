"""From a model's files to a program that runs."""
