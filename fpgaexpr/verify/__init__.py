"""Checks a trace against its source model, and generated code against the evaluator."""
