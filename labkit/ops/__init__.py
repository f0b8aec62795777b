"""The operations, each in one file or folder, which reads from top to bottom.

First comes the kernel, then its choice of block sizes, the checks of its arguments, the operator,
and last the public function. In a folder that is `__init__.py`, with the other kernels beside it.
"""
