"""The functions and classes that `import fpgaexpr` offers."""
