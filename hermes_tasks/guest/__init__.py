"""The program that serves an environment from inside.

It is sent to the environment as source, so it uses only the standard library of Python 3.8 and relative
imports. It has one thread, which keeps forking safe; whatever may take long runs in a child.
"""
