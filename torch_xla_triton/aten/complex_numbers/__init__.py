"""Formulas for the operators that are given complex numbers. See dispatch/complex_numbers.py."""
