"""Drawings, tables, plots, prediction files and the HTML report. Imports no torch."""
