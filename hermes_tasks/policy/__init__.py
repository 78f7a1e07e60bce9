"""Decides whether a call is allowed, needs approval, becomes a proposal or is blocked.

The gate calls `review.Policy.review`, which collects `Finding`s from plan mode, the operator's hooks and
settings, the command guard in `commands/`, and tirith. The most severe finding decides.
"""
