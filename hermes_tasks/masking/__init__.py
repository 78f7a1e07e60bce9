"""Finds secrets in text and replaces them with masks such as `[redacted-secret:NAME:TAG]`.

`masker.Masker` is the entry point. The other modules each recognise one kind of secret.
"""
