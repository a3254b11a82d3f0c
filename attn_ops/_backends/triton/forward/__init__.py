"""The forward pass. Each kernel's module also has its grid, and `plan` puts them together.

`tiles` and `stream_k` are two ways for a program to find its work, which is then `attend`'s, in a shape from `tilings`.
`balance` may run before them, and `combine` after.
"""
