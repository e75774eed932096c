"""Compiles a model's tokenizer, template and call format into the tables that a board follows."""
