"""The einsum kernel, which reads and writes arrays whose axes lie in any order."""
