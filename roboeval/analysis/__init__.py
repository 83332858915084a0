"""Comparing runs: statistics, tables and the HTML report."""
