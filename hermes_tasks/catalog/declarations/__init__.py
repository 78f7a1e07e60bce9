"""Renders a tool's JSON Schemas as TypeScript or Python type declarations, for `tool_describe`.

`reading` converts the schemas to the language-neutral types in `shapes`. `typescript` and `python` render
those types.
"""
