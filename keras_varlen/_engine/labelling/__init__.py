"""Sums and searches over all the ways to label a sequence.

`chain.py` and `messages.py` have the CRF, and `ctc.py` and `alignments.py` have CTC. `logspace.py`
has the arithmetic that they share.
"""
