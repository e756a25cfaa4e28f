"""The ratio p_target / p_source, and rejection sampling by it. Arrays in, arrays out.

Pagnoni, Gramatovici and Liu, "PAC Learning Guarantees Under Covariate Shift".
"""
