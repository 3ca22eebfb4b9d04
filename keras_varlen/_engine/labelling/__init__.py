"""Sums and searches over all the ways to label a sequence.

`chain.py` and `messages.py` have the CRF, `ctc.py` and `ctc_search.py` have CTC, and `edits.py` has
the edit distance. `logspace.py` has the arithmetic that they share.
"""
