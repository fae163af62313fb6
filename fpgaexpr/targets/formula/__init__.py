"""The target `formula`: closed-form formulas, in each syntax."""
