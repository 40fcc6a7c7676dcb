"""Extract the PyMC model from a model of Bambi, HSSM or pymc-marketing."""
