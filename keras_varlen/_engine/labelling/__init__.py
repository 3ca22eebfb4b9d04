"""Sums and searches over all the ways to label a sequence.

`chain.py` and `messages.py` have the CRF, and `edits.py` has the edit distance. CTC has its loss in
`ctc.py`, `alignments.py` and `ctc_steps.py`, and its searches in `ctc_search.py`. `logspace.py` has
the arithmetic that they share.
"""
