"""Finds a regular expression in text that arrives piece by piece, reading each character once.

Python's `re` backtracks, and neither it nor RE2 can go on where a search left off or say which text
may yet begin a match. So `re` only parses here. automaton.py makes states of what it parsed,
steps.py follows all the ways through them at once, and scanner.py holds text back meanwhile.
"""
