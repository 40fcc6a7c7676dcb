"""The data, model, estimators and figures of ``admissions.py``."""
